"""Pack buffers whose lifetimes are known into as little memory as possible."""

from ._buffers import Buffer, Plan
from ._errors import PlanningError, PoolError
from ._plan import plan
from ._pool import MemoryPool
from ._record import record
from ._schedule import Token

__all__ = ["Buffer", "MemoryPool", "Plan", "PlanningError", "PoolError", "Token", "plan", "record"]
