"""Failures that nobody has looked at, and the memory that they have spoiled.

An operation submitted just after a failure must fare like one submitted just before it. So a
failure stains its operands, and those of all that it cancels, until someone looks at it.
"""

import collections
import contextlib
import opcode
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ._footprints import Footprint
from ._index import Index

_ORPHANS_KEPT = 100
"""Failures whose futures are gone. Any more are only counted, so that memory stays flat."""
_YIELD = opcode.opmap["YIELD_VALUE"]


class Failure:
    def __init__(self, error: BaseException, number: int, notes: "_Notes") -> None:
        self.error, self.number = error, number
        self.count = 1
        self.stains: dict[tuple[Footprint, bool], weakref.ref[Any]] = {}
        """By footprint and whether it was written, a watch on the owner of the memory."""
        self.watch: weakref.ref[Any] | None = None
        self._notes = notes

    def see(self) -> None:
        """Takes no lock, since ``concurrent.futures.wait`` calls this with the future's held."""
        if self.count:
            self.count = 0
            self._notes.append((Failures.forget, self))


_Notes = collections.deque[tuple[Any, ...]]


class Failures:
    """Needs the scheduler's lock. What happens without it is noted, and caught up with later."""

    def __init__(self) -> None:
        self._unseen: dict[Failure, None] = {}
        self._orphans: dict[Failure, None] = {}
        self._stains: Index[Failure] = Index()
        self._notes: _Notes = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._unseen)

    def add(self, error: BaseException, number: int, future: object) -> Failure:
        self._catch_up()
        failure = Failure(error, number, self._notes)
        failure.watch = self._at_death(future, Failures._orphan, failure)
        self._unseen[failure] = None
        return failure

    def stain(self, failure: Failure, operands: dict[Footprint, Any], *, written: bool) -> None:
        for footprint, array in operands.items():
            self._stain(failure, (footprint, written), _owner_of(array))

    def cause(self, reads: Iterable[Footprint], writes: Iterable[Footprint]) -> Failure | None:
        """Return the earliest failure that an operation on this memory would depend on."""
        self._catch_up()
        found = self._stains.conflicts(reads, writes)
        return min(found, key=lambda failure: failure.number, default=None)

    def take(self) -> BaseException | None:
        """Return the earliest unseen error, with a note of the others, and forget them all."""
        self._catch_up()
        failures = sorted(self._unseen, key=lambda failure: failure.number)
        if (others := sum(failure.count for failure in failures) - 1) > 0:
            failures[0].error.add_note(
                f"{others:,} later operation{'s' * (others > 1)} of the flow failed too."
            )
        for failure in failures:
            self.forget(failure)
        return failures[0].error if failures else None

    def forget(self, failure: Failure) -> None:
        self._unseen.pop(failure, None)
        self._orphans.pop(failure, None)
        self._stains.remove(failure, [footprint for footprint, _ in failure.stains])
        failure.stains.clear()
        failure.count, failure.watch = 0, None

    def _stain(self, failure: Failure, key: tuple[Footprint, bool], owner: object) -> None:
        if key not in failure.stains:
            # The stain must go with the memory, whose address the next array may get.
            failure.stains[key] = self._at_death(owner, Failures._unstain, failure, key)
            footprint, written = key
            self._stains.add(failure, [footprint] * (not written), [footprint] * written)

    def _unstain(self, failure: Failure, key: tuple[Footprint, bool]) -> None:
        failure.stains.pop(key, None)
        self._stains.remove(failure, [key[0]])

    def _orphan(self, failure: Failure) -> None:
        if not failure.count:
            return
        if len(self._orphans) < _ORPHANS_KEPT:
            self._orphans[failure] = None
            return
        heir = next(reversed(self._orphans))
        heir.count += failure.count
        for key, watch in failure.stains.items():
            if (owner := watch()) is not None:
                self._stain(heir, key, owner)
        self.forget(failure)

    def _at_death(self, target: object, *note: Callable[..., None] | object) -> weakref.ref[Any]:
        notes = self._notes
        try:
            return weakref.ref(target, lambda _: notes.append(note))
        except TypeError:  # Another library's GPU array. Held, it keeps its address.
            return weakref.ref(self, lambda _: target)

    def _catch_up(self) -> None:
        while self._notes:
            method, *arguments = self._notes.popleft()
            method(self, *arguments)


def _owner_of(array: Any) -> Any:
    """Return the array that a view keeps alive, on the host or on a GPU."""
    while hasattr(base := getattr(array, "base", None), "strides") and hasattr(base, "base"):
        array = base
    return array


def drop_locals(error: BaseException) -> None:
    """A traceback would keep the operands alive for as long as the future."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            for frame, _ in traceback.walk_tb(each.__traceback__):
                if frame.f_code.co_code[frame.f_lasti] != _YIELD:  # It would close the generator.
                    with contextlib.suppress(RuntimeError):  # It is still running.
                        frame.clear()
            others = each.__cause__, each.__context__, *getattr(each, "exceptions", ())
            pending += [other for other in others if isinstance(other, BaseException)]
