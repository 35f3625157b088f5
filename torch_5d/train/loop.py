"""The training loop of one rank."""

import contextlib
import functools
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# Before ranks fork, so that they share it.
from torch_5d import CheckpointError, full_state_dict, init_mesh, parallelize
from torch_5d.checkpoint import retention
from torch_5d.checkpoint.preflight import check_storage
from torch_5d.config.source import build_model
from torch_5d.core import compat
from torch_5d.core.comm.rank_errors import RankError, has_peers
from torch_5d.core.comm.rendezvous import start_world
from torch_5d.model import program_of, watched
from torch_5d.recipe import resuming, trainable
from torch_5d.recipe.errors import InputError, Interruption, RunError
from torch_5d.recipe.identity import RunIdentity
from torch_5d.tensor.loss import ZLoss
from torch_5d.train import exporting
from torch_5d.train import optimizer as optimizers
from torch_5d.train.checkpoints import Checkpoints, writing
from torch_5d.train.consensus import Consensus, from_coordinator
from torch_5d.train.data import Batch, Readers, Rows
from torch_5d.train.job import Job, source_folder
from torch_5d.train.lock import check_held, locked
from torch_5d.train.profiling import profiled
from torch_5d.train.run_log import RunLog
from torch_5d.train.sample import sample
from torch_5d.train.schedules import last_step, rate_factor, rows_at
from torch_5d.train.stopping import deferring_sigterm

_IF_DIVERGED = "Try a lower optimizer.lr or a longer warm-up."
_LARGEST_WEIGHT = 2.0**50  # A sum of the squares of larger ones overflows fp32.
_LEAVING_SECONDS = 3  # For which a run that fails or is stopped goes on removing old checkpoints.


def train(job: Job) -> dict[str, Any]:
    """Runs the job, from its newest checkpoint if it has one, and returns its summary."""
    recipe = job.recipe
    if recipe.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch refuses to multiply without it.
        torch.use_deterministic_algorithms(True, warn_only=recipe.debug.deterministic_warn_only)
    if "WORLD_SIZE" in os.environ and not dist.is_initialized():
        seconds = recipe.comm.init_timeout_seconds
        start_world(
            dist.get_default_backend_for_device(job.device), timedelta(seconds=seconds) if seconds else None
        )
    mesh = init_mesh(**job.layout.mesh, device=job.device)
    warnings.filterwarnings("ignore", "The gradient is not finite")  # The report names the step, once.
    if dist.get_rank():
        warnings.filterwarnings("ignore", r"Rank \d+ is slow")
    with contextlib.ExitStack() as locks:
        run = from_coordinator(functools.partial(_lock_folders, job, locks))
        try:
            empty = trainable.empty_model(recipe, job.config, job.stored)
            return TrainingLoop(job, parallelize(empty, mesh, job.layout.plan, weights=job.source), run).run()
        except RankError as error:
            raise Interruption(str(error)) from None


def _lock_folders(job: Job, locks: contextlib.ExitStack) -> RunIdentity:
    """Makes sure that no other job, and no other run, is in this one's folders."""
    for folder in job.locked:
        locks.enter_context(locked(folder))
    if job.resumes and not resuming.candidates(job.recipe, job.checkpoints):
        raise Interruption(f"{job.resumes} was removed while the run was starting. Start it again.")
    return resuming.identified(job.recipe, job.checkpoints, job.identity())


class _Prefetched(NamedTuple):
    rows: int  # Of all data ranks.
    batch: Any
    place: dict[str, Any] | None  # In the data, after it.


class TrainingLoop:
    """What decides a branch here is the same on every rank, so all stop, skip and save together."""

    def __init__(self, job: Job, model: Any, run: RunIdentity) -> None:
        self.job, self.recipe, self.model = job, job.recipe, model
        device = torch.device(job.device)
        self.consensus = Consensus(model, device)
        self.readers = Readers(
            dist.get_rank(), dist.get_world_size(), self.consensus.total, self.consensus.share
        )
        self.report = RunLog(job, run, device)
        self.optimizer = optimizers.build(model, job.recipe, job.undecayed)
        checksum = from_coordinator(job.training.checksum)
        self.checkpoints = Checkpoints(
            job.recipe, job.checkpoints, run, model, self.optimizer, self.report, checksum
        )
        with self.consensus.sharing_errors():
            self.training = job.training.for_model(model).sized(self.readers)
        self.progress, self.stream = self.checkpoints.resume(self._open_data)
        if job.recipe.torch_5d.epochs:
            self._count_steps()
        optimizers.configure(self.optimizer, job.recipe)
        saving = self.checkpoints.saves and self.progress.step < self.recipe.training.steps
        self._check_storage(saving)
        exporting.prepare_export(job, model, run.id)
        if saving:  # Now, since the folders that the recipe names may be gone by the first save.
            from_coordinator(lambda: job.source.save(source_folder(job.recipe, run)))
        self.signalled: Callable[[], bool] = lambda: False
        self.batch: Batch | None = None  # The last one.
        self.prefetched: _Prefetched | Exception | None = None  # For the next step.
        self.skipped = 0  # Steps in a row.
        self.diverged = False  # Whether the last loss was not finite.
        self.updating = False  # Whether the weights may be ahead of `progress`.
        self.save_due = False

    def _open_data(self, state: dict[str, Any] | None) -> Rows:
        with self.consensus.sharing_errors():
            return self.training.stream(self.readers, state)

    def _count_steps(self) -> None:
        """The rate's schedule needs the last step, so the rest of the run's data is read once beforehand."""
        recipe, step = self.recipe, self.progress.step
        self.report.say(f"Counting the steps for torch_5d.epochs = {recipe.torch_5d.epochs:g}")
        with self.consensus.sharing_errors():
            left, _ = self.training.stream(self.readers, self.progress.data).count()
        steps = last_step(step, left, self.job.layout.rows * self.model.data_size, recipe.torch_5d)
        recipe = replace(recipe, training=replace(recipe.training, steps=steps))
        self.recipe = self.checkpoints.recipe = recipe
        self.report.job = replace(self.job, recipe=recipe)
        self.checkpoints.check_finished(step)

    def _check_storage(self, saving: bool) -> None:
        job = self.job
        # Frozen weights may be in 16 bits, and an adapter's files leave out a base that has files of its own.
        trained = job.trained * getattr(torch, self.recipe.training.dtype).itemsize
        weights = trained + 2 * (job.parameters - job.trained)
        keys = self.recipe.torch_5d
        stored = trained if keys.lora is not None and job.source.weights else weights
        try:
            if job.checkpoints and saving:
                count = self.checkpoints.growth(self.progress.step)
                fewer = f" That is for {count} checkpoints: checkpoint.keep_latest_k sets how many stay."
                each = stored + trained * (1 if self.recipe.optimizer.name == "Muon" else 2)  # The moments.
                check_storage(job.checkpoints, self.model, count * each, fewer if count > 1 else "")
            if job.export:
                check_storage(job.export.parent, self.model, weights if keys.merge_lora else stored)
        except CheckpointError as error:
            raise InputError(f"The run could not keep its result. {error}") from None

    def run(self) -> dict[str, Any]:
        checkpoints = self.checkpoints
        try:
            with self.report.running(self.model, self.progress.step + 1):
                with deferring_sigterm(checkpoints.saves) as self.signalled, self._saving_on_error():
                    self._train()
                # From here on SIGTERM ends a rank at once: all is saved, and an export is whole or absent.
                self._stop_if_signalled()
                self._export()
            self.report.finish(self.progress, self.stream, self._sample())
        except Exception:
            checkpoints.close(_LEAVING_SECONDS)
            raise
        checkpoints.close()
        paths = {
            "resumed_from": checkpoints.resumed and checkpoints.resumed.path,
            "checkpoint": checkpoints.newest,
        }
        return self.report.summary | {name: path and str(path) for name, path in paths.items()}

    def _train(self) -> None:
        first = self.progress.step + 1
        steps = range(first, self.recipe.training.steps + 1)
        self.report.say(*self.stream.notes())
        if first == 1 or not steps:
            self._validate()
        with profiled(self.recipe.profiling, self.job.traces, steps, self.report.warn) as stepped:
            for step in steps:
                self._step()
                stepped()
                if step % self.recipe.validation.freq == 0 or step == steps[-1]:
                    self._validate()
                if step < steps[-1]:
                    self._stop_if_signalled()
                    self._save_if_due()
        if steps:
            self._save_last()

    def _take(self, step: int) -> _Prefetched | Exception:
        """An error that all ranks have heard of is returned, for that step to raise."""
        model = self.model
        rows = rows_at(step, self.job.layout.rows * model.data_size, self.recipe.torch_5d)
        costs = program_of(model).costs if model.plan.repack else None
        try:
            with self.consensus.sharing_errors():
                batch = self.stream.take(rows, model.data_rank, model.data_size, costs)
                if batch is None:
                    raise InputError(
                        f"The data has changed, and ends before step {step}. Start the run again."
                    )
                return _Prefetched(self.stream.dealt, batch, self.stream.state())
        except Exception as error:
            if error is not self.consensus.error:
                raise
            return error

    def _step(self) -> None:
        recipe, model, progress = self.recipe, self.model, self.progress
        taken = self.prefetched or self._take(progress.step + 1)
        if isinstance(taken, Exception):
            raise taken
        rows, self.batch, place = taken
        self.report.say(*self.stream.notes())
        z_loss = recipe.torch_5d.z_loss
        loss = model.forward_backward(self.batch, loss_fn=ZLoss(z_loss) if z_loss else None)
        self.report.count(taken.batch)
        if progress.step + 1 < recipe.training.steps:  # Before any result is read, so a GPU is still at work.
            self.prefetched = self._take(progress.step + 2)
        norm = float(model.clip_grad_norm_(recipe.training.max_norm))
        self.updating = True
        progress.advance(rows, place)
        lr = recipe.optimizer.lr * rate_factor(progress.rate_step, recipe.training.steps, recipe.lr_scheduler)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.updating = False
        self._check_finite(float(loss), norm)
        with watched(model, "the training loop"):
            values = {"loss": float(loss), "grad_norm": norm, "lr": lr}
            if weight := self.recipe.torch_5d.mtp_weight:
                values["mtp_loss"] = float(self.model.metrics["mtp_loss"]) / weight
            self.report.step(progress.step, rows, values)

    def _check_finite(self, loss: float, norm: float) -> None:
        step, self.diverged = self.progress.step, not math.isfinite(loss)
        self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
        problem = f"The loss is {loss}" if self.diverged else f"The gradient norm is {norm}"
        last = step == self.recipe.training.steps
        if self.skipped > self.recipe.torch_5d.max_skipped_steps or (last and self.diverged):
            in_a_row = f", after {self.skipped - 1} skipped in a row" if self.skipped > 1 else ""
            raise self._divergence(f"{problem} at step {step}{in_a_row}.")
        if self.skipped:
            self.report.skipped(step, problem)
        elif norm and self.progress.is_sound(loss):
            self.progress.average(loss)
            self.checkpoints.trained_soundly()

    def _divergence(self, problem: str) -> RunError:
        checkpoints, way_back = self.checkpoints, ""
        checkpoints.wait()
        if checkpoints.folder and (step := checkpoints.sound_step) is not None:
            path = retention.path_of(checkpoints.folder, step)
            if path != checkpoints.newest:
                way_back = f" The last sound checkpoint is {path}: use --checkpoint.load_step {step}."
        return RunError(f"{problem} {_IF_DIVERGED}{way_back}")

    def _save_if_due(self) -> None:
        checkpoints = self.checkpoints
        # Steps may be skipped because the weights are broken, and those are not worth a save.
        self.save_due |= checkpoints.saves and checkpoints.is_due(self.progress.step)
        if self.save_due and not self.skipped:
            self.save_due = not self._save()

    def _save(self) -> bool:
        """Whether the step is saved or being saved, which it is not if its weights are broken."""
        if self.checkpoints.holds(self.progress.step):
            return True
        if self.diverged or not self.progress.step or self._has_overflowed():
            return False
        with watched(self.model, "saving"):
            from_coordinator(self._check_locks)
        self.checkpoints.save(self.progress)
        return True

    def _check_locks(self) -> None:
        for folder in self.job.locked:
            check_held(folder)

    def _save_last(self) -> None:
        checkpoints = self.checkpoints
        if not (self._save() if checkpoints.saves else not self._has_overflowed()):
            raise self._divergence(f"The weights have overflowed at step {self.progress.step}.")
        checkpoints.wait()
        # No later step will show whether the checkpoint before this one is still needed.
        spare = checkpoints.saves and checkpoints.keys.keep_latest_k and checkpoints.sound_step is not None
        if spare and self.progress.is_sound(float(self.model.evaluate(self.batch))):
            checkpoints.trained_soundly()

    def _has_overflowed(self) -> bool:
        """An update can do that to the weights, though its loss and gradient were finite."""
        shards = [compat.local(weight.detach()) for weight in self.model.parameters()]
        largest = torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], math.inf)
        return bool(self.consensus.total([not float(largest) < _LARGEST_WEIGHT])[0])

    def _stop_if_signalled(self) -> None:
        """It also notices that a save in the background has ended."""
        checkpoints, step = self.checkpoints, self.progress.step
        if not checkpoints.saves:
            return
        stopping, still_writing = self.consensus.total([self.signalled(), checkpoints.writing])
        if stopping:
            self._save()
        if stopping or not still_writing:
            checkpoints.wait()
        if stopping:
            kept = f"{checkpoints.newest} is saved" if checkpoints.newest else "Nothing is saved"
            raise RunError(f"Stopped by SIGTERM after step {step}. {kept}. The same command goes on.")

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """An error costs no training if it leaves the weights sound, and all ranks are there to save them."""
        try:
            yield
        except Exception as error:
            alone = not (has_peers() or self.updating or isinstance(error, RunError))
            if self.checkpoints.saves and (alone or error is self.consensus.error):
                try:
                    self._save()
                    self.checkpoints.wait()
                except RunError as failure:
                    self.report.warn(f"Step {self.progress.step} could not be saved. {failure}")
            raise

    def _validate(self) -> None:
        model, step = self.model, self.progress.step
        if self.job.validation is None:
            return
        settings, start = self.recipe.validation, time.perf_counter()
        with self.consensus.sharing_errors():
            data = self.job.validation.like(self.stream.data)
            batches = data.batches(settings.local_batch_size, model.data_rank, model.data_size, self.readers)
        total, tokens = 0.0, 0
        for _ in itertools.count() if settings.steps == -1 else range(settings.steps):
            self._stop_if_signalled()
            with self.consensus.sharing_errors():
                batch = next(batches, None)
            if batch is None:
                break
            loss = float(model.evaluate(batch))
            counted = int(model.metrics["tokens"])
            total, tokens = total + loss * counted, tokens + counted
        if not math.isfinite(total):
            raise self._divergence(f"The held-out loss is {total} at step {step}.")
        self.report.validation(step, total / max(tokens, 1), time.perf_counter() - start)

    def _export(self) -> None:
        if self.job.export:
            with writing():
                exporting.export(self.job, self.model)
            self.report.exported(self.job.export)

    def _sample(self) -> str | None:
        job = self.job
        if not job.prompt:
            return None
        weights = full_state_dict(self.model)
        if dist.get_rank() != 0:
            return None
        plain = trainable.applied(build_model(job.config, torch.float32), job.recipe)
        return sample(plain, weights, job.prompt, job.training, job.recipe.debug.seed)
