"""The benchmark runs through. Its timings mean nothing here, and are not judged."""

import sys

import numpy as np
import pytest
from click.testing import CliRunner


@pytest.fixture
def script(stress_modules):
    yield __import__("cuda_speed")
    del sys.modules["cuda_speed"]


def test_every_figure_is_reported(cupy, script, monkeypatch):
    if hasattr(cupy, "machine"):  # The stand-in has no arithmetic to train with.
        trainer = script.trainer
        monkeypatch.setattr(script, "trainer", lambda _, scale: trainer(np, scale))
    arguments = ["--scale", "0.002", "--rounds", "1", "--wait", "0"]
    result = CliRunner().invoke(script.main, arguments, catch_exceptions=False)
    assert result.output.count(" met") + result.output.count(" MISSED") == 4


def test_without_cupy_it_says_so(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    result = CliRunner().invoke(script.main)
    assert (result.exit_code, "needs CuPy" in result.output) == (1, True)
