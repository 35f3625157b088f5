"""A run's checkpoints: loading the one to go on from, saving, and which to keep."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_5d import CheckpointError, load, save
from torch_5d.checkpoint import retention
from torch_5d.checkpoint.lineage import Lineage
from torch_5d.core.comm.rank_errors import has_peers
from torch_5d.model import watched
from torch_5d.recipe import resuming
from torch_5d.recipe.described import initial_checkpoint
from torch_5d.recipe.errors import InputError, Interruption
from torch_5d.recipe.identity import RunIdentity
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.progress import Progress
from torch_5d.recipe.resuming import Candidate, Saved, StartKeys
from torch_5d.train import finished
from torch_5d.train.consensus import from_coordinator, is_coordinator
from torch_5d.train.data import DataChanged
from torch_5d.train.run_log import RunLog
from torch_5d.weights.errors import DamageError

T = TypeVar("T")
Opener = Callable[[dict[str, Any] | None], T]  # Opens the data at a saved place, or raises `DataChanged`.


class Checkpoints:
    """All ranks make the same calls, while rank 0 holds the folder's lock."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path | None,
        run: RunIdentity,
        model: torch.nn.Module,
        optimizer: Any,
        report: RunLog,
        data_checksum: int | None = None,
    ) -> None:
        self.recipe, self.keys, self.folder, self.run = recipe, recipe.checkpoint, folder, run
        self.model, self.optimizer, self.report = model, optimizer, report
        self.saves = folder is not None and not self.keys.load_only
        self._trained_with = finished.trained_with(recipe, run.config, data_checksum)
        self.resumed: Saved | None = None
        self.newest: Path | None = None  # That is whole.
        self._next = Lineage(parent_step=-1)  # Of the next save.
        self._pending: tuple[int, Future[None] | None] | None = None
        self._has_saved = False
        self._removal: threading.Thread | None = None

    def resume(self, open_data: Opener[T]) -> tuple[Progress, T]:
        """Loads the newest sound checkpoint of the history, else the one that the recipe starts from."""
        try:
            found, serial = from_coordinator(self._candidates)
            self._next = replace(self._next, serial=serial)
            return self._resume_own(found, open_data) if found else self._start(open_data)
        except CheckpointError as error:
            raise InputError(str(error)) from None

    def _candidates(self) -> tuple[list[Candidate], int]:
        if self.folder is None:
            return [], 0
        if self.saves:
            self._set_aside()  # A kill may have come between a save and this.
        return resuming.candidates(self.recipe, self.folder, self.run), retention.next_serial(self.folder)

    def _resume_own(self, found: list[Candidate], open_data: Opener[T]) -> tuple[Progress, T]:
        for path, looks_whole, asked in found:
            try:
                saved = from_coordinator(partial(Saved.read, path))
                resuming.check_same_run(self.recipe, self.run, saved)
                anew = asked or not self.saves or self.run.has_other_data(saved.run)
                applied = () if anew else saved.start_keys.excluded
                progress, data = self._resume_from(saved, applied, open_data)
            except CheckpointError as error:
                # Another model's checkpoint, or one of a newer format, must not be trained past.
                if asked or (looks_whole and not isinstance(error, DamageError)):
                    raise
                self.report.warn(f"{path} is passed over. {error}")
                continue
            self.newest, self._next = path, replace(self._next, parent_serial=saved.lineage.serial)
            if progress.step and path.parent == self.folder:
                self._next = replace(
                    self._next, parent_step=progress.step, sound_step=saved.lineage.sound_step
                )
            if saved.run.start is None:
                self.report.say(
                    "It has no record of its starting weights, so the recipe's are taken for them."
                )
            if self.keys.load_step != -1 and not asked:
                self.report.say(
                    f"The run has gone back to step {self.keys.load_step} already, with these settings."
                )
            return progress, data
        raise InputError(
            f"No checkpoint in {self.folder} can be loaded. Restore one, or start anew with another "
            "job.dump_folder."
        )

    def _start(self, open_data: Opener[T]) -> tuple[Progress, T]:
        if path := initial_checkpoint(self.recipe):
            if not self.keys.initial_load_model_only:
                return self._resume_from(from_coordinator(partial(Saved.read, path)), (), open_data)
            load(path, self.model)
        return Progress(), open_data(None)

    def _resume_from(
        self, saved: Saved, applied: tuple[str, ...], open_data: Opener[T]
    ) -> tuple[Progress, T]:
        """Parts that were excluded on the way to this checkpoint are loaded, unless the data is new again."""
        named = self.keys.exclude_from_loading
        excluded = tuple(part for part in named if part not in applied)
        progress = Progress.from_stored(saved.progress, excluded, saved.path)
        try:
            data = open_data(progress.data)
            if progress.data and self.run.has_other_data(saved.run):
                raise DataChanged(
                    f"{saved.path} was trained on other data: the first record differs. Restore it, use "
                    "another job.dump_folder, or go on with the new data from its start with "
                    "--checkpoint.exclude_from_loading dataloader."
                )
        except DataChanged:
            if "dataloader" in named and applied:
                return self._resume_from(saved, (), open_data)
            raise
        load(saved.path, self.model, None if "optimizer" in excluded else self.optimizer)
        self.resumed = saved
        if not self.recipe.torch_5d.epochs:  # Else the steps are still to be counted.
            self.check_finished(progress.step)
        without = f", without its {', '.join(excluded)}" if excluded else ""
        self.report.say(f"Resuming after step {progress.step} from {saved.path}{without}")
        return progress, data

    def check_finished(self, step: int) -> None:
        if self.resumed and step >= self.recipe.training.steps and not self.keys.load_only:
            from_coordinator(partial(finished.check_trained_with, self._trained_with, self.resumed.path))

    def is_due(self, step: int) -> bool:
        return step % self.keys.interval == 0 or (step == 1 and self.keys.enable_first_step_checkpoint)

    def growth(self, step: int) -> int:
        """By how many checkpoints the folder grows, at least. Those who keep all may move them away."""
        assert self.folder is not None
        interval, keep = self.keys.interval, self.keys.keep_latest_k
        to_come = math.ceil(self.recipe.training.steps / interval) - step // interval
        present = len(from_coordinator(partial(retention.whole, self.folder)))
        return max(min(to_come, keep + 1 - present), 1)

    def holds(self, step: int) -> bool:
        """Whether this step is saved, or being saved."""
        return step == self._next.parent_step

    @property
    def sound_step(self) -> int | None:
        """That of the latest checkpoint from which training went on soundly."""
        return self._next.sound_step

    @property
    def writing(self) -> bool:
        """On this rank."""
        return bool(self._pending and self._pending[1] and not self._pending[1].done())

    def save(self, progress: Progress) -> None:
        assert self.folder is not None
        self.wait()
        path = self._watched(partial(retention.free_path, self.folder, progress.step))
        lineage, wait = self._next, self.keys.async_mode == "disabled"
        extra = progress.as_extra() | self.run.as_extra() | lineage.as_extra()
        extra |= StartKeys.of(self.recipe).as_extra() | {finished.KEY: self._trained_with}
        with writing():
            self._pending = progress.step, save(path, self.model, self.optimizer, extra, wait=wait)
        self._next = Lineage(lineage.serial + 1, lineage.serial, progress.step, lineage.sound_step)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Waits for the last save. Only once it is whole do other checkpoints move or go."""
        if self._pending is None:
            return
        assert self.folder is not None
        (step, future), self._pending = self._pending, None
        with writing():
            if future:
                future.result()
        self._watched(self._set_aside)
        self.newest, self._has_saved = retention.path_of(self.folder, step), True
        self.report.say(f"Saved {self.newest}")
        self._remove_old()

    def trained_soundly(self) -> None:
        """The weights that come from the last checkpoint have given a sound loss, so older ones may go."""
        if self._next.parent_step not in (-1, self.sound_step):
            self._next = replace(self._next, sound_step=self._next.parent_step)
            if self._has_saved and self._pending is None:
                self._remove_old()

    def close(self, seconds: float | None = None) -> None:
        """Waits for old checkpoints to be gone. What is left of one after `seconds`, a later run removes."""
        if self._removal:
            self._removal.join(seconds)

    def _watched(self, work: Callable[[], T]) -> T:
        """`from_coordinator` during training, so that a rank that is lost meanwhile is named."""
        with watched(self.model, "saving") if has_peers() else contextlib.nullcontext():
            return from_coordinator(work)

    def _set_aside(self) -> None:
        assert self.folder is not None
        if moved := retention.set_aside(self.folder):
            self.report.say(f"Set aside in {moved[0].parent}: {', '.join(path.name for path in moved[::-1])}")

    def _remove_old(self) -> None:
        """Beside training, since ranks that waited for a slow disk would take it for a hang."""
        if is_coordinator():
            arguments = self._removal, self.sound_step
            self._removal = threading.Thread(target=self._remove, args=arguments, daemon=True)
            self._removal.start()

    def _remove(self, earlier: threading.Thread | None, sound_step: int | None) -> None:
        assert self.folder is not None
        if earlier:
            earlier.join()
        try:
            retention.remove_old(self.folder, self.keys.keep_latest_k, sound_step)
        except OSError as error:
            self.report.warn(f"Old checkpoints could not be removed: {error}.")


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise Interruption(str(error)) from None
