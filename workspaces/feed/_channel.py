"""Messages and descriptors over a socket, whose two ends take strict turns to send."""

import array
import os
import socket
import struct
from collections.abc import Callable, Sequence

from ._errors import WorkerError
from ._repository import POLL

MOST_FILES = 253
"""The descriptors that Linux passes in one message."""

_HEADER = struct.Struct("Q")
_FIRST_READ = 2**16


class Channel:
    """Raises EOFError if the other end has gone. During a wait, it calls ``watch`` now and then."""

    def __init__(self, end: socket.socket, watch: Callable[[], None] | None = None) -> None:
        self._socket, self._watch = end, watch or (lambda: None)
        end.setblocking(True)
        # Python's own timeouts add a poll to each call, and so one more wait for the GIL.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if watch else ():
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(POLL * 1e6)))

    def send(self, message: bytes, files: Sequence[int] = ()) -> None:
        rest = memoryview(_HEADER.pack(len(message)) + message)
        extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        while rest:
            try:
                rest = rest[self._socket.sendmsg([rest], extra, socket.MSG_NOSIGNAL) :]
                extra = []
            except BlockingIOError:
                self._watch()
            except ConnectionError:
                raise EOFError from None

    def receive(self, files: list[int]) -> bytearray:
        """Return a message. Its descriptors are added to ``files``, for the caller to close."""
        message = bytearray()
        while len(message) < _HEADER.size:
            message += self._read(_FIRST_READ, files)
        size = _HEADER.size + _HEADER.unpack_from(message)[0]
        while len(message) < size:
            message += self._read(min(size - len(message), 4 * _FIRST_READ), files)
        del message[: _HEADER.size]
        return message

    def _read(self, size: int, files: list[int]) -> bytes:
        room = socket.CMSG_SPACE(MOST_FILES * array.array("i").itemsize)
        while True:
            try:
                data, extra, flags, _ = self._socket.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
                break
            except BlockingIOError:
                self._watch()
            except ConnectionError:
                raise EOFError from None
        for level, kind, packed in extra:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                files += array.array("i", packed)
        if flags & socket.MSG_CTRUNC:
            raise WorkerError(
                f"Process {os.getpid()} has too many open files to receive a worker's memory."
                " Close some, or raise the limit with 'ulimit -n'."
            )
        if not data:
            raise EOFError
        return data
