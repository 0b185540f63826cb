"""The feed scripts in stress/, run small. Their timings mean nothing here, and are not judged."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import workspaces

STRESS = Path(__file__).parents[2] / "stress"


def verdicts(script, *args):
    environment = {"PYTHONPATH": str(Path(workspaces.__file__).parents[1]), "COLUMNS": "200"}
    done = subprocess.run(
        [sys.executable, STRESS / script, *args],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert "Traceback" not in done.stderr
    found = dict(re.findall(r"^ (\S.*?)  .* (met|MISSED) *$", done.stdout, re.M))
    assert done.returncode == ("MISSED" in found.values())
    return found


def test_the_benchmark_judges_each_target():
    assert len(verdicts("feed.py", "--scale", "0.01", "--rounds", "1")) >= 5


@pytest.mark.parametrize(("plant", "verdict"), [([], "met"), (["--plant"], "MISSED")])
def test_the_leak_check_passes_until_a_leak_is_planted(plant, verdict):
    found = verdicts("feed_leaks.py", "prefetch", "--batches", "1", "--epochs", "24", *plant)
    assert found["prefetch, epochs: growth"] == verdict
    assert found["prefetch, epochs: more threads or descriptors"] == "met"
