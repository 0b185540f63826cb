"""Pinned NumPy arrays, and values on both sides."""

import numpy as np
import pytest

import workspaces
from workspaces import Workspace, owner
from workspaces.cuda import Mirrored
from workspaces.diagnostics import Direction, PerformanceTracker

MiB = 2**20


@pytest.fixture(params=["full", "host_only"])
def pinning(request):
    return lambda **options: Workspace("pin", device="cuda", mirroring=request.param, **options)


@pytest.fixture
def is_pinned(cupy):
    return lambda array: cupy.cuda.pinned_memory.is_memory_pinned(array.ctypes.data)


def test_what_overflows_is_pageable_until_the_next_entry(cupy, pinning, is_pinned):
    with pinning() as w:
        tiny, small, large = np.ones(3), np.ones(5000), np.ones(MiB)
        assert [is_pinned(each) for each in (tiny, small, large)] == [True, True, False]
        assert (owner(cupy.empty(5)) == "pin") == (w.config.mirroring == "full")
    assert (owner(large), w.stats.live_bytes) == ("pin", 8 * (5003 + MiB))
    with pinning():
        assert is_pinned(large)
        assert large.all()


@pytest.mark.parametrize("level", ["reasonable", "immediate"])
def test_a_loop_is_pinned_from_its_second_cycle(pinning, is_pinned, level):
    for cycle in range(4):
        with pinning(aggressiveness=level):
            found = [is_pinned(each) for each in [np.zeros(MiB), np.ones(MiB // 2), np.ones(9)]]
        assert all(found) == (cycle > 0)


def test_a_preallocation_is_pinned_at_once_and_goes_back_whole(machine, pinning, is_pinned):
    with pinning(initial_size="16 MiB") as w:
        assert is_pinned(np.ones(MiB))
    calls = machine.calls["pin"]
    with w:
        assert not np.zeros(MiB).any()
    assert (machine.calls["pin"], sum(machine.pinned.values())) == (calls, 18 * MiB)
    w.destroy()
    assert not machine.pinned


def test_under_install_new_memory_is_pinned_by_the_clock(cupy, is_pinned, eventually):
    workspaces.install("pin", device="cuda:0", mirroring="full")
    large = np.ones(MiB)
    eventually(lambda: is_pinned(large))
    assert large.all()


def test_memory_that_cannot_be_pinned_is_used_as_it_is(machine, pinning, caplog):
    machine.can_pin = False
    with pinning():
        assert owner(np.ones(5000)) == "pin"
    assert "cannot pin" in caplog.text


def test_limits_and_escapes_hold_for_pinned_arrays(cupy, pinning):
    with pytest.raises(MemoryError, match="memory_limit"), pinning(memory_limit="1 MiB"):
        np.ones(MiB)
    with pytest.raises(workspaces.EscapeError), pinning(on_escape="raise", replace=True):
        _kept = np.ones(5000)


def test_set_has_read_a_pinned_source_when_it_returns(cupy, pinning, stall):
    with pinning():
        array = cupy.empty(5000)
        stall()
        array.set(np.ones(5000))
        np.full(5000, 2.0)
    assert (array.get() == 1).all()


def test_set_waits_on_the_gpu_that_it_copies_to(cupy, machine, pinning):
    with cupy.cuda.Device(1):
        array = cupy.empty(5000)
    with pinning():
        array.set(np.ones(5000))
        np.full(5000, 2.0)
    assert (array.get() == 1).all()


def test_a_download_that_was_dropped_lands_in_no_other_array(cupy, pinning, stall):
    array = cupy.full(5000, 1.0)
    with pinning(on_escape="raise"):
        stall()
        array.get(blocking=False)
        other = np.zeros(5000)
        cupy.cuda.runtime.deviceSynchronize()
        changed = bool(other.any())
        del other
    assert not changed


def test_a_side_is_copied_only_when_it_is_stale(machine):
    value = Mirrored(np.zeros(4))

    def copies(side, **options):
        machine.copies.clear()
        side(**options)
        return machine.copies

    assert copies(value.host) == []
    assert copies(value.device) == ["up"]
    assert copies(value.host) == copies(value.device) == copies(value.device, write=True) == []
    assert "current on cuda:0>" in repr(value)
    assert copies(value.host) == ["down"]
    assert copies(value.device) == copies(value.host, write=True) == []
    assert copies(value.device, write=True) == ["up"]
    assert copies(value.host, write=True) == ["down"]


SOURCES = {
    "host": lambda cupy: np.zeros((3, 4)),
    "strided": lambda cupy: np.zeros((3, 8))[:, ::2],
    "read-only": lambda cupy: np.broadcast_to(0.0, (3, 4)),
    "big-endian": lambda cupy: np.zeros((3, 4), ">f8"),
    "device": lambda cupy: cupy.full((3, 4), 0.0),
    "device-strided": lambda cupy: cupy.full((3, 8), 0.0)[:, ::2],
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_writes_on_either_side_and_any_stream_add_up(cupy, stall, source):
    value = Mirrored(source(cupy))
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True):
            array = value.device(write=True)
            stall()
            array += 1
        value.host(write=True)[...] *= 2
    assert (value.device().get() == 6).all()
    assert (value.host() == 6).all()
    with pytest.raises(ValueError, match="read-only"):
        value.host()[0] = 1


@pytest.mark.parametrize("value", [[1.0], np.array(["a"]), np.ma.masked_all(3)], ids=type)
def test_only_plain_numbers_can_be_mirrored(value):
    with pytest.raises(TypeError, match="numeric"):
        Mirrored(value)


@pytest.mark.parametrize("profiling", [False, True])
def test_transfers_feed_the_tracker_under_profiling(cupy, profiling):
    workspaces.configure(profiling=profiling)
    value = Mirrored(np.ones(MiB))
    workspaces.detach(value.device(write=True))
    value.host()
    rates = PerformanceTracker.instance().current_bandwidth()[0]
    assert rates.pop(Direction.HOST_TO_HOST) == 0
    assert [rate > 0 for rate in rates.values()] == [profiling] * 3
