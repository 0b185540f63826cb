"""Which arrays of a swap pool are in RAM.

Every decision is made by the thread that enters a step, from the schedule alone and never from how
far the disk has got. The background thread only carries the decisions out, in their order. So a
read follows the write that it depends on, memory is given up before it is taken again, and the
same program moves the same bytes on every run.
"""

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from ..planning import PoolError
from ..planning._pool import Layout
from ..planning._schedule import Life, Position
from ._device import SwapDevice
from ._frames import Frame, Frames
from ._worker import Worker


@attrs.define(eq=False)
class _Stay:
    """One spell of a life in RAM. It counts against the budget from the moment it is decided."""

    life: Life
    key: tuple[int, int]  # the tick of its next use, and a serial number to break ties
    ticket: int = 0  # of the job that sets `frame`
    frame: Frame | None = None
    dirty: bool = False

    @property
    def held(self) -> bool:
        return self.frame is not None and self.frame.held


class Cache:
    """The store of a ``SwapPool``. It owns the device."""

    def __init__(
        self, layout: Layout, position: Position, device: SwapDevice, budget: int, lookahead: int
    ) -> None:
        self._offsets = layout.offsets
        self._position = position
        self._device = device
        self._budget = budget
        self._lookahead = lookahead
        self._stays: dict[Life, _Stay] = {}
        self._by_next_use: list[_Stay] = []
        self._saved: set[Life] = set()  # the file has their contents, or will by the next read
        self._serial = itertools.count()
        self._passed = 0  # the ticks before this one are accounted for
        self._torn = False
        self.resident_bytes = 0
        self.seconds_stalled = 0.0
        self.frames = Frames(budget, device)
        self._worker = Worker(self)

    def prepare(self) -> None:
        position = self._position
        with self._deciding():
            now = position.tick
            self._pass_until(now)
            needed = self._wanted(now) if position.lives else []
            for life in needed:
                self._bring(life, now, urgent=True)
            ticket = max((self._stays[life].ticket for life in needed), default=0)
            self._look_ahead(now + bool(position.lives))
        began = time.perf_counter()
        self._worker.wait(ticket)
        self.seconds_stalled += time.perf_counter() - began

    def memory(self, life: Life, *, writable: bool) -> NDArray[np.uint8]:
        stay = self._stays[life]
        assert stay.frame is not None
        # It stays dirty until it is evicted, since the caller may keep the array until then.
        stay.dirty |= writable
        return stay.frame.lend(writable=writable)

    def flush(self) -> None:
        with self._deciding():
            self._pass_until(self._position.next_tick)
            for stay in self._by_next_use[::-1]:
                # A temporal array that the next step needs has no place in the file to wait in.
                if stay.life in self._offsets or not stay.dirty:
                    self._evict(stay, save=True)
            ticket = self._worker.submit(self.frames.drop_spares)
        self._worker.wait(ticket)

    def close(self, *, quietly: bool) -> None:
        try:
            failure = self._worker.stop()
        finally:
            self._device.close()
        self._stays.clear()
        self._by_next_use.clear()
        self.frames.drop_spares()
        self.resident_bytes = 0
        if failure is not None and not quietly:
            raise failure

    def abandon(self) -> None:
        """Close in a forked child, which has no background thread."""
        self._device.close()

    @contextlib.contextmanager
    def _deciding(self) -> Iterator[None]:
        """Guard the books: if an interrupt leaves them half changed, they are never used again."""
        if self._torn:
            raise PoolError(
                "The pool was interrupted while it moved arrays; its contents are lost."
            )
        self._worker.wait(0)
        self._torn = True
        yield
        self._torn = False

    def _pass_until(self, now: int) -> None:
        """Account for the steps that were run or skipped since the last call."""
        position = self._position
        for tick in range(self._passed, now):
            for life in position.lives_at(tick):
                stay = self._stays.get(life)
                ends = not life.lasting and life.steps[-1] == position.step_at(tick)
                if ends or not position.has_begun(life, tick):
                    self._saved.discard(life)
                    if stay:
                        self._evict(stay, save=False)
                elif stay:
                    self._unlist(stay)
                    self._list(stay, position.next_use(life, tick))
        self._passed = now

    def _wanted(self, tick: int) -> list[Life]:
        """Return the lives that a tick uses, less those whose first step was skipped."""
        position = self._position
        return [
            life
            for life in position.lives_at(tick)
            if life.steps[0] == position.step_at(tick) or position.has_begun(life, tick)
        ]

    def _look_ahead(self, first: int) -> None:
        # Within one pass from here, a life that is not resident is met first at its next use.
        last = min(first + self._lookahead, self._passed + len(self._position.schedule.steps))
        for tick in range(first, last):
            for life in self._wanted(tick):
                if not self._bring(life, tick, urgent=False):
                    return

    def _bring(self, life: Life, tick: int, *, urgent: bool) -> bool:
        """See that a life will be resident for a tick, and return whether there was room.

        There always is for an ``urgent`` one, since the budget covers any one step.
        """
        if life in self._stays:
            return True
        victims = self._victims(self.resident_bytes + life.nbytes - self._budget, tick, urgent)
        if victims is None:
            return False
        for victim in victims:
            self._evict(victim, save=True)
        stay = self._stays[life] = _Stay(life, (0, 0))
        self._list(stay, tick)
        self.resident_bytes += life.nbytes
        offset = self._offsets[life] if life in self._saved else None

        def load() -> None:
            stay.frame = self.frames.load(life.nbytes, offset)

        stay.ticket = self._worker.submit(load)
        return True

    def _victims(self, excess: int, tick: int, urgent: bool) -> list[_Stay] | None:
        """Choose ``excess`` bytes to evict: those needed furthest ahead, and later than ``tick``.

        Evicting an array that the user still holds frees nothing, so those come last. They go only
        for a step that waits for it, lest the user write to one while it is being saved.
        """

        def candidates() -> Iterator[_Stay]:
            held = []
            for stay in itertools.takewhile(lambda s: s.key[0] > tick, reversed(self._by_next_use)):
                if stay.held:
                    held.append(stay)
                elif stay.life.nbytes:
                    yield stay
            if urgent:
                yield from held

        victims, choices = [], candidates()
        while excess > 0:
            if (victim := next(choices, None)) is None:
                return None
            victims.append(victim)
            excess -= victim.life.nbytes
        return victims

    def _evict(self, stay: _Stay, *, save: bool) -> None:
        self._unlist(stay)
        del self._stays[stay.life]
        self.resident_bytes -= stay.life.nbytes
        offset = None
        if save and stay.dirty:
            offset = self._offsets[stay.life]
            self._saved.add(stay.life)

        def unload() -> None:
            frame, stay.frame = stay.frame, None
            assert frame is not None
            self.frames.unload(frame, offset)

        self._worker.submit(unload)

    def _list(self, stay: _Stay, tick: int) -> None:
        stay.key = (tick, next(self._serial))
        bisect.insort(self._by_next_use, stay, key=_key)

    def _unlist(self, stay: _Stay) -> None:
        del self._by_next_use[bisect.bisect_left(self._by_next_use, stay.key, key=_key)]


def _key(stay: _Stay) -> tuple[int, int]:
    return stay.key
