"""The C extension. Everything else about the build is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

core = Extension(
    "workspaces._native._core",
    sources=sorted(glob("workspaces/_native/*.c")),
    depends=sorted(glob("workspaces/_native/*.h")),
    define_macros=[
        ("_GNU_SOURCE", None),
        ("Py_LIMITED_API", "0x030B0000"),
        ("NPY_NO_DEPRECATED_API", "NPY_1_22_API_VERSION"),
        ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),  # the first with data-memory handlers
    ],
    extra_compile_args=[
        *("-std=c11", "-O2", "-Wall", "-Wextra", "-Wshadow", "-fvisibility=hidden", "-pthread"),
        *("-isystem", numpy.get_include()),
    ],
    extra_link_args=["-pthread"],
    py_limited_api=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
