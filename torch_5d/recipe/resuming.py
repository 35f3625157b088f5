"""Which checkpoint a recipe goes on from. It reads only manifests, and needs no ranks."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch_5d.checkpoint import retention
from torch_5d.checkpoint.lineage import Lineage, extra_item
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.recipe import progress
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.identity import RunIdentity
from torch_5d.recipe.keys import Recipe
from torch_5d.weights.errors import CheckpointError

_KEY = "start_keys"  # In a checkpoint's `extra`.


@dataclass(frozen=True)
class StartKeys:
    """The keys that say how to start. A checkpoint holds those of its job, so that they apply only once."""

    load_step: int = -1
    settings: str = ""  # A hash of those with which the run went back. With others, it goes back again.
    excluded: tuple[str, ...] = ()

    @staticmethod
    def of(recipe: Recipe) -> "StartKeys":
        keys, training = recipe.checkpoint, recipe.training
        settings: list[Any] = [
            asdict(replace(recipe.optimizer, implementation="fused")),
            asdict(replace(recipe.lr_scheduler, total_steps=None)),
            [training.seq_len, training.global_batch_size, training.max_norm],
            [recipe.torch_5d.z_loss, recipe.torch_5d.shuffle, recipe.debug.seed],
        ]
        # Only where they are set, so that the hash of a run without them stays what it was.
        ours = recipe.torch_5d
        settings += [sorted(ours.freeze)] * bool(ours.freeze) + [ours.mixture] * bool(ours.mixture)
        settings += [ours.muon_momentum] * (recipe.optimizer.name == "Muon")
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
        return StartKeys(keys.load_step, digest, keys.exclude_from_loading)

    def as_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}


@dataclass(frozen=True)
class Saved:
    """What a checkpoint's manifest says of its run."""

    path: Path
    id: str
    run: RunIdentity
    lineage: Lineage
    start_keys: StartKeys
    progress: Any

    @staticmethod
    def read(path: Path) -> "Saved":
        record = Manifest.read(path)
        keys, stored = StartKeys(**extra_item(record, _KEY) or {}), extra_item(record, progress.KEY)
        return Saved(path, record.id, RunIdentity.of(record), Lineage.of(record), keys, stored)

    @staticmethod
    def if_readable(path: Path) -> "Saved | None":
        """Loading it will say what is wrong with one that is not."""
        try:
            return Saved.read(path)
        except (CheckpointError, OSError):
            return None


class Candidate(NamedTuple):
    path: Path
    looks_whole: bool
    asked: bool = False  # `checkpoint.load_step` goes back to it.


def candidates(recipe: Recipe, folder: Path | None, run: RunIdentity | None = None) -> list[Candidate]:
    """The run's own checkpoints to try, in order. Without `run`, its data is taken to be as it was."""
    if folder is None:
        return []
    history, step = retention.history(folder), recipe.checkpoint.load_step
    if step == -1 or _has_gone_back(recipe, history, run):
        return [Candidate(entry.path, entry.is_whole()) for entry in history]
    own = retention.path_of(folder, step)
    found = [
        entry.path for entry in (*history, *retention.entries(folder)) if entry.step == step and entry.header
    ]
    found += sorted((folder / retention.ABANDONED).glob(f"*/{own.name}"), reverse=True)
    return [Candidate(found[0] if found else own, True, asked=True)]


def resumed(recipe: Recipe, folder: Path | None) -> Saved | None:
    """The first of them whose manifest can be read."""
    return next(filter(None, (Saved.if_readable(x.path) for x in candidates(recipe, folder))), None)


def identified(recipe: Recipe, folder: Path | None, run: RunIdentity) -> RunIdentity:
    """`run` as the folder knows it, if it has been there. Raises `InputError` if another run has."""
    history = retention.history(folder) if folder else []
    saved = next(filter(None, (Saved.if_readable(entry.path) for entry in history)), None)
    if saved is None:
        return run
    check_same_run(recipe, run, saved)
    return run.continuing(saved.run)


def check_same_run(recipe: Recipe, run: RunIdentity, saved: Saved) -> None:
    new_data = "dataloader" in recipe.checkpoint.exclude_from_loading
    if found := run.differences(saved.run, new_data):
        more = f" (and {len(found) - 3} more)" if len(found) > 3 else ""
        raise InputError(
            f"{saved.path} belongs to another run: {'; '.join(found[:3])}{more}. Give this run another "
            "job.dump_folder, or restore the recipe to resume that one."
        )


def _has_gone_back(recipe: Recipe, history: list[retention.StepFolder], run: RunIdentity | None) -> bool:
    """Whether the history already comes from these keys, so that a restart must not lose it."""
    newest = next((entry for entry in history if entry.header), None)
    last = math.inf if recipe.torch_5d.epochs else recipe.training.steps
    if newest is None or recipe.checkpoint.load_only or newest.step > last:
        return False
    saved = Saved.read(newest.path)
    if run and run.has_other_data(saved.run):  # By content, since a restart may find it in another place.
        return False
    applied, keys = saved.start_keys, StartKeys.of(recipe)
    same = (applied.load_step, applied.settings) == (keys.load_step, keys.settings)
    return same and set(keys.excluded) <= set(applied.excluded)
