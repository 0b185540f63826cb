"""Run a job whose arrays exceed a memory budget, by keeping the rest in a file."""

from ._device import SwapDevice, SwapError
from ._pool import SwapPool

__all__ = ["SwapDevice", "SwapError", "SwapPool"]
