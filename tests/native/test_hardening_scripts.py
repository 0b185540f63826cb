"""stress/soak.py and stress/scale.py, run small. Times and RSS mean little here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import workspaces

STRESS = Path(__file__).parents[2] / "stress"


def run(script, *args):
    environment = {"PYTHONPATH": str(Path(workspaces.__file__).parents[1]), "COLUMNS": "200"}
    return subprocess.run(
        [sys.executable, STRESS / f"{script}.py", *args],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )


def test_a_short_soak_keeps_every_byte():
    done = run("soak", "--allocations", "800000", "--rounds", "2")
    for name in ("Wrong arrays", "Failed children", "Scopes left open", "Bytes held at the end"):
        assert re.search(rf"{name} +0 ", done.stdout), done.stdout + done.stderr
    assert all(line.endswith(" MiB") for line in done.stderr.splitlines()), done.stderr


def test_the_soak_catches_a_changed_byte():
    done = run("soak", "--allocations", "20000", "--rounds", "2", "--plant")
    assert re.search(r"Wrong arrays +2 .* MISSED", done.stdout), done.stdout + done.stderr
    assert done.returncode == 1


@pytest.mark.parametrize("case", ["ids", "threads"])
def test_many_arenas_take_few_mappings(case):
    done = run("scale", case, "--scale", "0.1", "--repeats", "1")
    rows = re.findall(rf"([\d,]+) {case} .* ([\d,]+) *$", done.stdout, re.M)
    assert len(rows) == 2, done.stdout + done.stderr
    (few, least), (many, most) = ([int(n.replace(",", "")) for n in row] for row in rows)
    assert most - least < (many - few) * {"ids": 0.5, "threads": 8}[case]
