"""Random histories of one dump folder: no sound training is lost, and no other run's is resumed.

The checkpoints, their lineage and their retention are real. Training is a stand-in whose one weight is a hash
of all the steps that led to it, so a checkpoint tells which history it belongs to.
"""

import contextlib
import os
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import torch_5d as t5
from torch_5d.checkpoint import retention
from torch_5d.recipe import resuming
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.identity import RunIdentity
from torch_5d.recipe.reader import overridden, read_recipe
from torch_5d.train.checkpoints import Checkpoints
from torch_5d.train.data import DataChanged

RECIPE = read_recipe("demo", {})[0]
SILENT = SimpleNamespace(say=lambda *lines: None, warn=pytest.fail)
OURS = {"config": {"rope_theta": 1e4}, "start": "A", "weights": "a", "tokenizer": "t"}
OTHERS = [
    {"weights": "b"},
    {"start": "random", "weights": None},
    {"tokenizer": "u"},
    {"config": {"rope_theta": 1}},
]


class Killed(BaseException):
    pass


class Trace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    @staticmethod
    def read(path):
        t5.load(path, model := Trace())
        return model.weight.item()


@dataclass(frozen=True)
class Job:
    steps: int = 2  # More than it resumes from.
    interval: int = 1
    keep: int = 1
    lr: int = 1
    data: str = "x"
    back: int | None = None  # So many checkpoints.
    excluded: str = ""
    diverges: bool = False
    killed_at: int | None = None  # The rename before which it dies. It is then restarted.
    other: int | None = None


@dataclass(frozen=True)
class State:
    """What a checkpoint should hold."""

    trace: float = 0.0
    step: int = 0
    data: str = ""
    place: int = 0
    sound: bool = True
    ancestors: frozenset = frozenset()


@contextlib.contextmanager
def dying_before_rename(number):
    """Every change that a reader of the folder can see is a rename."""
    rename, count = os.rename, iter(range(10**6))

    def mortal(*paths):
        if next(count) >= number:
            raise Killed
        rename(*paths)

    with mock.patch("os.rename", mortal), contextlib.suppress(Killed):
        yield


class Folder:
    """Plays jobs, and keeps its own account of what they have saved."""

    def __init__(self, path):
        self.path, self.saved, self.newest = path, {}, None
        self.applied = None  # The keys of the job that saved last.
        self.abandoned = set()

    def play(self, job):
        history = [self.saved[Trace.read(path)] for _, path in retention.whole(self.path)]
        target = history[job.back % len(history)] if history and job.back is not None else None
        last = (target or self.newest or State()).step + job.steps
        keys = {"training.steps": last, "optimizer.lr": job.lr}
        keys |= {"checkpoint.keep_latest_k": job.keep, "checkpoint.interval": job.interval}
        keys |= {"checkpoint.load_step": target.step if target else -1}
        keys |= {"checkpoint.exclude_from_loading": job.excluded} if job.excluded else {}
        recipe = overridden(RECIPE, {key: str(value) for key, value in keys.items()})
        if job.other is not None and self.newest:
            before = sorted(self.path.rglob("*"))
            with pytest.raises(InputError, match="belongs to another run"):
                self.open(recipe, job, OURS | OTHERS[job.other])
            assert sorted(self.path.rglob("*")) == before
            return
        if job.killed_at is not None:
            with dying_before_rename(job.killed_at):
                self.train(recipe, job, target)
            self.check()
            recipe = overridden(recipe, {"training.dataset_path": "/another/machines/copy"})
        self.train(recipe, job, target)
        self.check()

    def open(self, recipe, job, identity):
        run = resuming.identified(recipe, self.path, RunIdentity(**identity, data=job.data))
        model = Trace()
        checkpoints = Checkpoints(recipe, self.path, run, model, torch.optim.SGD(model.parameters()), SILENT)
        # In this thread, so that a kill can fall in a removal too.
        checkpoints._remove_old = lambda: checkpoints._remove(None, checkpoints.sound_step)
        return checkpoints, *checkpoints.resume(lambda state: state["place"] if state else 0)

    def expected(self, recipe, job, target):
        """The state that the job should start from, or None if it should be refused."""
        if self.newest is None:
            return State(data=job.data)
        named = set(recipe.checkpoint.exclude_from_loading)
        step, lr, data, excluded = self.applied
        again = target and (step, lr, data) == (target.step, job.lr, job.data) and named <= excluded
        goes_back = target and not (again and self.newest.step <= recipe.training.steps)
        start = target if goes_back else self.newest
        if start.data != job.data and "dataloader" not in named:
            return None
        anew = named if goes_back or start.data != job.data else named - excluded
        step, place = start.step * ("train_state" not in anew), start.place * ("dataloader" not in anew)
        ancestors = start.ancestors | {start.trace} if step else frozenset()
        return State(start.trace, step, job.data, place, start.sound, ancestors)

    def train(self, recipe, job, target):
        if (state := self.expected(recipe, job, target)) is None:
            with pytest.raises(DataChanged):
                self.open(recipe, job, OURS)
            return
        checkpoints, progress, place = self.open(recipe, job, OURS)
        weight = checkpoints.model.weight
        assert (weight.item(), progress.step, place) == (state.trace, state.step, state.place)
        while progress.step < recipe.training.steps:
            if state.sound:
                checkpoints.trained_soundly()
            progress.advance(1, {"place": (place := place + 1)})
            trace = float(zlib.crc32(f"{state.trace} {len(self.saved)} {place}".encode()))
            weight.data.fill_(trace)
            sound, ancestors = state.sound and not job.diverges, state.ancestors | {state.trace}
            state = State(
                trace, progress.step, job.data, place, sound, ancestors if state.step else frozenset()
            )
            if checkpoints.is_due(progress.step) or progress.step == recipe.training.steps:
                self.save(checkpoints, progress, state, job)

    def save(self, checkpoints, progress, state, job):
        others = set(self.on_disk()) - state.ancestors
        try:
            checkpoints.save(progress)
        finally:
            if state.trace in self.on_disk():
                self.saved[state.trace] = self.newest = state
                self.abandoned |= others
                keys = checkpoints.keys
                self.applied = keys.load_step, job.lr, job.data, set(keys.exclude_from_loading)

    def on_disk(self):
        """Read without the code under test."""
        found = [path.parent for path in self.path.rglob("torch-5d.json") if ".partial-" not in str(path)]
        return {_trace_of(path): path for path in found}

    def check(self):
        if self.newest is None:
            return
        history, kept = [Trace.read(path) for _, path in retention.whole(self.path)], self.on_disk()
        assert history[0] == self.newest.trace, "An export would take another checkpoint."
        assert set(history[1:]) <= self.newest.ancestors
        assert self.abandoned <= kept.keys(), "An abandoned checkpoint was deleted."
        line = [x for x in self.saved.values() if x is self.newest or x.trace in self.newest.ancestors]
        if sound := [x for x in line if x.sound]:
            assert sound[-1].trace in kept, "The last sound checkpoint is gone."


def _trace_of(path):
    (shard,) = path.glob("*.safetensors")
    return load_file(shard)["model.weight@"].item()


JOBS = st.builds(
    Job,
    steps=st.integers(1, 3),
    interval=st.integers(1, 3),
    keep=st.sampled_from([1, 1, 2, 3, 0]),
    lr=st.sampled_from([1, 1, 2]),
    data=st.sampled_from("xxxy"),
    back=st.none() | st.integers(0, 3),
    excluded=st.sampled_from(["", "", "dataloader", "train_state", "dataloader,train_state"]),
    diverges=st.sampled_from([False, False, False, True]),
    killed_at=st.none() | st.integers(0, 5),
    other=st.sampled_from([None] * 12 + [0, 1, 2, 3]),
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(JOBS, min_size=2, max_size=5))
@example([Job(steps=3, keep=0), Job(back=2, killed_at=1), Job(back=1), Job()])
@example([Job(), Job(excluded="dataloader,train_state", killed_at=2), Job(excluded="dataloader,train_state")])
@example([Job(steps=3, keep=0), Job(back=2, steps=3, killed_at=4)])
@example([Job(), Job(steps=3, diverges=True), Job(back=1, lr=2)])
@example([Job(), *(Job(other=number) for number in range(4)), Job(data="y")])
def test_any_history(jobs):
    with tempfile.TemporaryDirectory() as path, mock.patch("os.fsync"):
        folder = Folder(Path(path))
        for job in jobs:
            folder.play(job)
