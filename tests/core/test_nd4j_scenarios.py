"""ND4J's own workspace tests, as far as a user can see them, with this design's figures."""

import collections
import contextlib
import threading

import numpy as np
import pytest

import workspaces
from workspaces import Workspace, current, detach, leverage, outside, owner

MiB = 2**20
FIXED = {"initial_size": 10 * MiB, "max_size": 10 * MiB, "overallocation": 0}
FIRST = {"overallocation": 0, "learning": "first_loop", "spill": "external"}
LATER = FIRST | {"learning": "over_time"}


def take(size):
    return np.empty(size, np.uint8)


def cycle(workspace, *sizes):
    """Return the capacity after a cycle that holds arrays of these sizes at once."""
    with workspace:
        [take(size) for size in sizes]
    return workspace.stats.capacity


def live(*handles):
    return [handle.stats.live_bytes for handle in handles]


class TestSizing:
    def test_fail_refuses_one_request_and_serves_the_next(self):
        with Workspace("w", initial_size=MiB, overallocation=0, spill="fail") as workspace:
            held = [take(40)]
            with pytest.raises(MemoryError):
                take(80_000_000)
            assert live(workspace) == [40]
            held.append(take(40))
            assert live(workspace) == [80]

    @pytest.mark.parametrize("sizes", [(800, 800), (800, 80)])
    def test_first_loop_learns_the_first_cycle_only(self, sizes):
        with Workspace("w", **FIRST) as workspace:
            held = [take(size) for size in sizes]
            assert (workspace.stats.capacity, workspace.stats.spilled_bytes) == (0, sum(sizes))
            del held
        assert [cycle(workspace, size) for size in (800, 9000)] == [sum(sizes)] * 2

    def test_overallocation_goes_on_what_is_learned_and_not_on_initial_size(self):
        assert cycle(Workspace("a", **FIRST | {"overallocation": 1}), 800) == 1600
        assert cycle(Workspace("b", initial_size=1024, overallocation=1, learning="none")) == 1024
        later = Workspace("c", **LATER | {"overallocation": 1}, cycles_before_initialization=10)
        assert [cycle(later, 80 * i) for i in range(1, 11)] == [0] * 9 + [1600]

    def test_min_size_holds_from_the_second_cycle(self):
        with Workspace("w", min_size=10 * MiB, overallocation=1, spill="external") as workspace:
            take(800)
            assert workspace.stats.capacity == 0
        assert cycle(workspace, 800) == 10 * MiB

    def test_over_time_sizes_itself_once(self):
        workspace = Workspace("w", **LATER)
        assert [cycle(workspace, 800 * i) for i in range(1, 10)] == [0, 0] + [2400] * 7

    @pytest.mark.parametrize(("spill", "expected"), [("external", 800), ("reallocate", 8000)])
    def test_a_spill_after_learning(self, spill, expected):
        workspace = Workspace("w", **LATER | {"spill": spill}, cycles_before_initialization=1)
        assert [cycle(workspace, 800), cycle(workspace, 8000)] == [800, expected]
        assert workspace.stats.peak_bytes == 8000

    def test_reallocate_grows_on_the_spot(self):
        workspace = Workspace("w", **LATER | {"spill": "reallocate"})
        assert [cycle(workspace, 800 * i) for i in range(1, 11)] == list(range(800, 8001, 800))


class TestNesting:
    def test_three_deep(self):
        with Workspace("a") as a:
            held = [take(800)]
            with Workspace("b") as b:
                held.append(take(800))
                with Workspace("c") as c:
                    held.append(take(800))
                    assert live(a, b, c) == [800] * 3
                held.append(take(800))
            held.append(take(800))
            assert live(a, b, c) == [1600, 1600, 800]
        del held
        assert (live(a, b, c), current()) == ([0] * 3, None)

    def test_reentry(self):
        with Workspace("a") as a:
            held = [take(800)]
            with Workspace("a"):
                held.append(take(800))
            held.append(take(800))
            assert (live(a), a.stats.cycles) == ([2400], 0)

    def test_an_inner_loop_learns_on_its_own(self):
        with Workspace("outer") as outer:
            inner = Workspace("inner")
            assert [cycle(inner, 8 * x) for x in range(1, 101)][-1] == int(800 * 1.3)
        assert (outer.stats.allocations, inner.stats.cycles) == (0, 100)

    def test_a_borrowed_copy_belongs_to_the_lender(self):
        with Workspace("a") as a:
            first = take(40)
            with Workspace("b") as b:
                second = take(40)
                with Workspace("a"):
                    twin = second.copy()
                assert (owner(first), owner(twin), live(a, b), current()) == ("a", "a", [80, 40], b)

    def test_the_order_of_unwinding(self):
        outer, inner, seen = Workspace("outer"), Workspace("inner"), []
        with contextlib.ExitStack() as stack:
            for door in (outer, inner, outer, outside()):
                stack.callback(lambda: seen.append(current()))
                stack.enter_context(door)
            assert (current(), owner(take(40))) == (None, None)
        assert seen == [outer, inner, outer, None]

    def test_outside_and_detach_leave_the_workspace_alone(self):
        with Workspace("w", **FIXED) as workspace:
            values, square = np.arange(1.0, 6), np.arange(100.0).reshape(10, 10)
            with outside():
                unattached = take(40)
            twin, column = detach(values), detach(square[:, 1])
            assert live(workspace) == [840]
        assert [owner(each) for each in (unattached, twin, column)] == [None] * 3
        assert (twin.sum(), column.base, column.tolist()) == (15, None, list(range(1, 100, 10)))

    def test_leverage(self):
        with Workspace("outer") as outer:
            with Workspace("inner", **FIXED) as inner:
                values = np.arange(5.0)
                lifted = leverage(values)
                assert live(outer, inner) == [40, 40]
                del values
            with inner:
                np.full(5, -1.0)
            assert lifted.sum() == 10

    def test_returning_and_raising(self):
        def leave():
            with Workspace("w", **FIXED):
                return np.ones(5)

        array = leave()
        assert (owner(array), Workspace("w").stats.escaped_arrays, current()) == ("w", 1, None)
        with pytest.raises(KeyError), Workspace("w"):
            raise KeyError
        assert current() is None

    def test_each_thread_has_its_own_arena(self):
        together = threading.Barrier(21)

        def work():
            with Workspace(), Workspace():
                together.wait()
                together.wait()

        threads = [threading.Thread(target=work) for _ in range(20)]
        for thread in threads:
            thread.start()
        together.wait()
        names = sorted(each.thread for each in workspaces.stats())
        together.wait()
        for thread in threads:
            thread.join()
        assert names == sorted(thread.name for thread in threads)


RINGS = {
    "unbounded": [[800]] * 300,
    "circular": [[80_000]] * 300,
    "time series": [[4000] * 2, [16_000]]
    + [[4000] * 2] * 16
    + [[4000] * 3] * 100
    + [[4000] * 2] * 100,
    "variable input": [[819_200]] * 2 + [[1_638_400]] + [[819_200]] * 100,
    "batches": [[128 * 784 * 8, 128 * 10 * 8]] * 100,
}


@pytest.mark.parametrize("ring", RINGS)
@pytest.mark.parametrize("spill", ["reallocate", "external"])
@pytest.mark.parametrize("retained", [3, 25])
def test_retain_cycles_keeps_a_ring_flat_and_right(ring, spill, retained):
    workspace = Workspace("ring", retain_cycles=retained, spill=spill, on_escape="raise")
    held = collections.deque(maxlen=retained)
    bound = (retained + 1) * max(map(sum, RINGS[ring]))
    for number, sizes in enumerate(RINGS[ring]):
        with workspace:
            held.append((number % 256, [np.full(size, number % 256, np.uint8) for size in sizes]))
        mark, oldest = held[0]
        assert all(array[0] == array[-1] == mark for array in oldest)
        del oldest
        assert workspace.stats.resident_bytes <= 1.15 * bound + 2**16
    assert workspace.stats.escaped_arrays == workspace.stats.spilled_bytes == 0


class TestModes:
    @pytest.mark.parametrize(("preset", "capacity"), [(FIXED, 10 * MiB), (FIRST, 800)])
    def test_spill_everything(self, preset, capacity):
        workspaces.configure(mode="spill_everything")
        with Workspace("w", **preset) as workspace:
            array = take(800)
            assert (owner(array), workspace.stats.spilled_bytes) == ("w", 800)
            del array
        assert (workspace.stats.capacity, workspace.stats.spilled_bytes) == (capacity, 0)

    def test_bypass(self):
        with Workspace("outer"), Workspace("w", mode="bypass", **FIXED) as workspace:
            assert (owner(take(800)), workspace.stats.resident_bytes) == (None, 0)


class TestDefectsThatWeLack:
    def test_regrowth_has_headroom(self):
        workspace = Workspace("w", learning="first_loop")
        assert [cycle(workspace, size) for size in (1000, 2000, 2008)] == [1300, 2600, 2600]

    def test_reallocate_grows_to_the_cap(self):
        assert cycle(Workspace("w", initial_size=1000, max_size=4096), 8000) == 4096

    def test_an_initial_size_does_not_stop_learning(self):
        assert cycle(Workspace("w", initial_size=1000, **FIRST), 8000) == 8000

    def test_reallocate_grows_without_learning(self):
        assert cycle(Workspace("w", learning="none", overallocation=0), 8000) == 8000

    def test_fail_can_start_without_an_initial_size(self):
        assert cycle(Workspace("w", spill="fail", max_size=9000), 8000) == 9000

    def test_a_ring_smaller_than_its_cycle_overwrites_nothing(self):
        with Workspace("w", initial_size=1000, max_size=1000, retain_cycles=1):
            arrays = [np.full(size, i, np.uint8) for i, size in enumerate([600, 600, 5000])]
        assert [set(array) for array in arrays] == [{0}, {1}, {2}]

    def test_reentry_and_outside_do_not_share_a_counter(self):
        with Workspace("a") as a, Workspace("a"):
            with outside():
                pass
            assert current() == a

    def test_the_count_does_not_drift(self):
        workspace = Workspace("w", **FIRST)
        for size in range(1, 9000, 99):
            cycle(workspace, size, size)
        assert workspace.stats.live_bytes == workspace.stats.spilled_bytes == 0
