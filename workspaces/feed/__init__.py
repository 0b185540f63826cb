"""Feed batches to a loop: a bounded queue, and prefetching without copies."""

from ._errors import ClosedError, EndOfStream, WorkerError
from ._prefetch import prefetch, prefetch_map
from ._repository import Repository

__all__ = ["ClosedError", "EndOfStream", "Repository", "WorkerError", "prefetch", "prefetch_map"]
