"""Feed batches to a loop: a bounded queue, and prefetching without copies."""

from ._errors import ClosedError, EndOfStream
from ._repository import Repository

__all__ = ["ClosedError", "EndOfStream", "Repository"]
