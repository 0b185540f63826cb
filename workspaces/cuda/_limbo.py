"""Freed device blocks that a stream may still be using.

CuPy frees an array when Python drops it, usually before its kernels have run. With one stream that
is harmless, since the block's next user queues behind them. With several, a block waits here until
every stream has passed the point at which it was freed.
"""

import collections
import weakref

from .._native import core
from ._driver import Driver, Event, Stream

_BATCH = 16
"""Freed blocks that share one event on each stream."""


class Limbo:
    """``free`` runs in finalizers, so it takes no lock. The rest needs its GPU's."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._current_stream = driver, driver.current_stream
        self.only: Stream = None
        """The one stream in use, if no other has been seen or all others are gone."""
        self._trusted: Stream = None  # Its pending work may lie on free blocks.
        self._streams: dict[int, weakref.ref[Stream]] = {}
        self._freed: collections.deque[tuple[int, Stream]] = collections.deque()
        self._batches: collections.deque[tuple[list[Event], list[int]]] = collections.deque()

    def __len__(self) -> int:
        return len(self._freed) + sum(len(blocks) for _, blocks in self._batches)

    def free(self, address: int) -> None:
        stream = self._current_stream()
        if stream is self.only:
            core.device_free(address)
        else:
            self.only = None
            core.device_disown(address)
            self._freed.append((address, stream))

    def admit(self, stream: Stream) -> None:
        """Make every free block safe for this stream."""
        self.note(stream)
        if len(self._freed) >= _BATCH:
            self.sweep()
        if len(self._streams) == 1 and not self._freed and not self._driver.is_per_thread(stream):
            self.only = self._trusted = stream

    def note(self, stream: Stream) -> None:
        """Wait for this stream too, from now on and for as long as it exists."""
        self._alive()
        if stream.ptr not in self._streams:
            self._streams[stream.ptr] = weakref.ref(stream)
            self.only = None
            if self._trusted is not None:
                self._trusted.synchronize()
                self._trusted = None

    def sweep(self) -> None:
        """Give back to their arenas the blocks that no stream can be using."""
        self._seal()
        while self._batches and all(event.done for event in self._batches[0][0]):
            self.wait_for_oldest()

    def wait_for_oldest(self) -> bool:
        if not self._batches:
            return False
        events, blocks = self._batches.popleft()
        for event in events:
            event.synchronize()
        for address in blocks:
            core.device_free(address)
        return True

    def flush(self) -> None:
        self._seal()
        while self.wait_for_oldest():
            pass

    def _seal(self) -> None:
        freed = [self._freed.popleft() for _ in range(len(self._freed))]
        if not freed:
            return
        for stream in {stream.ptr: stream for _, stream in freed}.values():
            self.note(stream)
        driver = self._driver
        # The legacy stream waits for every thread's own default stream.
        streams = [driver.default_stream if driver.is_per_thread(s) else s for s in self._alive()]
        self._batches.append((list(map(driver.record, streams)), [each for each, _ in freed]))

    def _alive(self) -> list[Stream]:
        streams = {handle: watch() for handle, watch in self._streams.items()}
        if gone := [handle for handle, stream in streams.items() if stream is None]:
            self._driver.synchronize()  # A destroyed stream runs on, and can no longer be asked.
            for handle in gone:
                self._streams.pop(handle, None)
        return [stream for stream in streams.values() if stream is not None]
