"""A run's checkpoints: which to go on from, when to save, and which to keep."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_5d import CheckpointError, export_hf, load, save
from torch_5d.checkpoint import series
from torch_5d.checkpoint.errors import DamageError
from torch_5d.train.errors import InputError, Interruption
from torch_5d.train.job import Job
from torch_5d.train.progress import Progress
from torch_5d.train.report import Report


class Checkpoints:
    """All ranks make the same calls."""

    def __init__(self, job: Job, model: Any, optimizer: torch.optim.Optimizer, report: Report) -> None:
        self.job, self.model, self.optimizer, self.report = job, model, optimizer, report
        self.keys, self.folder = job.recipe.checkpoint, job.checkpoints
        self.saves = self.folder is not None and not self.keys.load_only
        self.newest: Path | None = None  # That is whole.
        self._pending: tuple[Path, Future[None] | None] | None = None

    def resume(self) -> Progress:
        """Loads the run's newest sound checkpoint, else the one that the recipe starts from, if any."""
        keys = self.keys
        try:
            if self.folder and (progress := self._resume_own(self.folder)):
                return progress
            if keys.initial_load_path and not keys.initial_load_in_hf:
                path = Path(keys.initial_load_path).expanduser()
                if not keys.initial_load_model_only:
                    return self._go_on_from(path)
                load(path, self.model)
                self.report.say(f"Starting from the weights of {path}")
        except CheckpointError as error:
            raise InputError(str(error)) from None
        return Progress()

    def _resume_own(self, folder: Path) -> Progress | None:
        asked = self.keys.load_step != -1
        found = [(series.path_of(folder, self.keys.load_step), True)] if asked else _listed(folder)
        for path, looks_whole in found:
            try:
                progress = self._go_on_from(path)
            except CheckpointError as error:
                # Another model's checkpoint, or one of a newer format, must not be trained past.
                if asked or (looks_whole and not isinstance(error, DamageError)):
                    raise
                self.report.warn(f"{path} is passed over. {error}")
            else:
                self._is_newest(path)
                return progress
        if found:
            raise InputError(
                f"No checkpoint in {folder} can be loaded. Restore one, or start anew with another "
                "job.dump_folder."
            )
        return None

    def _go_on_from(self, path: Path) -> Progress:
        excluded = self.keys.exclude_from_loading
        extra = load(path, self.model, None if "optimizer" in excluded else self.optimizer)
        progress = Progress.from_extra(extra, excluded, path)
        self.report.summary["resumed_from"] = str(path)
        without = f", without its {', '.join(excluded)}" if excluded else ""
        self.report.say(f"Resuming after step {progress.step} from {path}{without}")
        return progress

    def is_due(self, step: int) -> bool:
        return step % self.keys.interval == 0 or (step == 1 and self.keys.enable_first_step_checkpoint)

    @property
    def writing(self) -> bool:
        """On this rank."""
        return bool(self._pending and self._pending[1] and not self._pending[1].done())

    def save(self, progress: Progress) -> None:
        assert self.folder is not None
        self.settle()
        path, wait = series.path_of(self.folder, progress.step), self.keys.async_mode == "disabled"
        with _writing():
            self._pending = path, save(path, self.model, self.optimizer, progress.as_extra(), wait=wait)
        if wait:
            self.settle()

    def settle(self) -> None:
        """Waits for the last save. Only once it is whole do older ones go."""
        if self._pending is None:
            return
        (path, future), self._pending = self._pending, None
        with _writing():
            if future:
                future.result()
            if dist.get_rank() == 0:
                series.prune(path.parent, self.keys.keep_latest_k)
        self._is_newest(path)
        self.report.say(f"Saved {path}")

    def finish(self) -> None:
        self.settle()
        job = self.job
        if job.export is None:
            return
        dtype = self.keys.export_dtype and getattr(torch, self.keys.export_dtype)
        with _writing():
            try:
                export_hf(job.export, self.model, dtype=dtype)
            except CheckpointError as error:  # It may be all that the run keeps.
                export_hf(job.export, self.model, dtype=dtype, force=True)
                self.report.warn(f"The export was forced. {error}")
            if dist.get_rank() == 0 and job.training.encoder.needs_tokenizer:
                job.training.tokenizer.save(job.export)
        self.report.summary["export"] = str(job.export)
        self.report.say(f"Exported {job.export}")

    def _is_newest(self, path: Path) -> None:
        self.newest = path
        self.report.summary["checkpoint"] = str(path)


def _listed(folder: Path) -> list[tuple[Path, bool]]:
    """Every step's folder, newest first, and whether it looks whole. Rank 0 lists, since others may lag."""
    found: list[Any] = [None]
    if dist.get_rank() == 0:
        whole = series.whole(folder)
        found = [[(path, (step, path) in whole) for step, path in series.steps(folder)]]
    dist.broadcast_object_list(found)
    return found[0]


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise Interruption(str(error)) from None
