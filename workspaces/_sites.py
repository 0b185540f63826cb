"""Where arrays were made: the first line, going outwards, that is not in an installed package."""

import functools
import os
import site
import sysconfig
from typing import NamedTuple

from ._native import core
from .config import format_size


class Site(NamedTuple):
    """A line of code, and the arrays made there that are still alive."""

    file: str
    line: int
    arrays: int
    bytes: int

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "inside installed packages"
        return f"{place}: {count_arrays(self.arrays, self.bytes)}"


def count_arrays(arrays: int, size: int) -> str:
    return f"{arrays:,} array{'s' * (arrays != 1)}, {format_size(size)}"


@functools.cache
def prepare() -> None:
    """Say which files are libraries. Must come before any array is watched."""
    paths = sysconfig.get_paths()
    folders = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    folders |= {*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(__file__)}
    core.set_library_prefixes((b"<frozen ", *(os.fsencode(folder + os.sep) for folder in folders)))


def live_sites(overdue_in: core.Arena | None = None) -> list[Site]:
    """Return the sites of all watched arrays, or of those escaping an arena, largest first."""
    return sorted(map(Site._make, core.live_sites(overdue_in)), key=lambda site: -site.bytes)
