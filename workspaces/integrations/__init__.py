"""Workspaces inside other people's workers: one module for each engine, and one line to use it.

Each takes ``config``, ``id`` and ``options`` as ``Workspace`` does. They replace the options that
the id had. Workers in other processes also get the caller's ``configuration()``.
"""

from ._pools import initializer

__all__ = ["initializer"]
