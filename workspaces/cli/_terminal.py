"""Showing users' text and users' errors at a terminal."""

import contextlib
import importlib
import os
from types import TracebackType

_LAUNCHING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(importlib.__file__) + os.sep,
    contextlib.__file__,
    "<frozen ",
)


def printable(text: str) -> str:
    """Users' paths must not add lines or steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def users_part(frames: TracebackType | None) -> TracebackType | None:
    """Return a traceback from where we handed over to the user's code, if we did."""
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_LAUNCHING):
        frames = frames.tb_next
    return frames
