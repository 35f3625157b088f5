"""A schedule that is added as one entry, in a copy of the package, is known to every folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_5d
from tests.planner.support import SMALL, saved

# 1F1B with one forward pass more ahead. It gives no lower bounds.
ENTRY = """
    "eager": ScheduleEntry(
        rows=_by_rank(
            lambda rank, p, m: straight._alternate(
                straight._all(rank, "F", m), straight._all(rank, "B", m), ahead=p - rank + 1
            )
        ),
        titan_names=("Eager1F1B",),
        periodic=True,
    ),
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    shutil.copytree(Path(torch_5d.__file__).parent, root / "torch_5d")
    registry = root / "torch_5d/pipeline/schedules/registry.py"
    before, start, after = registry.read_text().partition("\nSCHEDULES = {")
    registry.write_text(before + start + ENTRY + after)

    def run(*words):
        done = subprocess.run([sys.executable, *map(str, words)], cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_it_is_drawn(python, tmp_path):
    words = "-m", "torch_5d", "schedule", "eager", "--ranks", 4, "--microbatches", 8
    out = python(*words, "--svg", tmp_path / "eager.svg")
    assert out.startswith("eager: 4 ranks, 4 stages, 8 microbatches, simulated")
    assert "peak activations  5 " in out
    assert "eager: 4 ranks" in (tmp_path / "eager.svg").read_text()


def test_it_is_planned(python, tmp_path):
    job = "-m", "torch_5d", "plan", saved(tmp_path, SMALL), "--gpus", 2, "--seq-len", 2048, "--json"
    job += "--global-batch", 16, "--pp", 2, "--micro-batch", 1, "--recompute", "none", "--chunks", 1
    pinned = json.loads(python(*job, "--schedule", "eager"))["layouts"][0]
    found = {x["schedule"]: x for x in json.loads(python(*job, "--top", 20))["layouts"]}
    assert found["eager"] == pinned
    assert pinned["memory_gib"] > found["1f1b"]["memory_gib"]


def test_it_is_built_from_a_recipes_name(python):
    program = """
from torch_5d.pipeline.schedules import registry
from torch_5d.recipe.settings import SCHEDULES
for row in registry.build(SCHEDULES["Eager1F1B"], 2, 3).rows:
    print(*row)
"""
    assert python("-c", program).splitlines() == ["0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1F1 1B0 1F2 1B1 1B2"]
