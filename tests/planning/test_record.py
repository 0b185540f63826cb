"""record(): from NumPy code to buffers."""

import contextlib
import threading

import numpy as np
import pytest

from workspaces import Workspace, destroy_all
from workspaces.planning import PoolError, plan, record

KIB = 1024


def large(recording):
    """Leave out the scalars and scratch that NumPy makes for itself."""
    return [buffer for buffer in recording.buffers if buffer.size >= 100 * KIB]


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: Workspace("recorded")])
def test_lifetimes_follow_the_code(scope):
    before = np.empty(900 * KIB, np.uint8)
    with scope(), record() as recording:
        a = np.empty(100 * KIB, np.uint8)
        b = np.zeros(200 * KIB, np.uint8)
        del a, before
        c = np.empty(300 * KIB, np.uint8)
        view = b[::2]
        del b
        survivor = np.empty(400 * KIB, np.uint8)
        del view, c
    destroy_all()
    assert [(b.size // KIB, b.start, b.end) for b in recording.buffers] == [
        (100, 0, 2),
        (200, 1, 4),
        (300, 2, 4),
        (400, 3, 4),
    ]
    assert plan(recording.buffers).size == 900 * KIB
    assert survivor.nbytes == 400 * KIB


def test_a_chain_of_temporaries_needs_room_for_two():
    x = np.ones(100 * KIB)
    with record() as recording:
        for _ in range(10):
            x = np.sin(x)
    assert len(large(recording)) == 10
    assert plan(large(recording)).size == 2 * x.nbytes


def test_a_free_in_another_thread_ends_the_buffer():
    with record() as recording:
        box = [np.empty(100 * KIB, np.uint8)]
        thread = threading.Thread(target=box.clear)
        thread.start()
        thread.join()
        np.empty(100 * KIB, np.uint8)
    assert plan(recording.buffers).size == 100 * KIB


def test_recordings_nest():
    with record() as outer:
        np.empty(100 * KIB, np.uint8)
        with record() as inner:
            np.empty(200 * KIB, np.uint8)
    assert [b.size // KIB for b in outer.buffers] == [100, 200]
    assert [b.size // KIB for b in inner.buffers] == [200]


def test_the_buffers_are_not_known_before_the_end():
    with record() as recording, pytest.raises(PoolError, match="run to its end"):
        _ = recording.buffers
    assert recording.buffers == []
