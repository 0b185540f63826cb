"""Writing the files that users ask for."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import click


def save(path: Path, content: bytes) -> None:
    """Write a file so that a failure leaves the old one whole."""
    with naming(path):
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".workspaces-{os.urandom(8).hex()}")
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn an error of the system into one line that names the file."""
    try:
        yield
    except OSError as error:
        raise click.ClickException(f"{path}: {error.strerror}") from None
