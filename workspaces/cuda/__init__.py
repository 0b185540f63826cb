"""Workspaces on a GPU, through CuPy. Importing this needs neither."""

from ._mirrored import Mirrored

__all__ = ["Mirrored"]
