"""The training loop of one rank."""

import functools
import itertools
import math
import os
import time
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_5d import full_state_dict, init_mesh, parallelize  # Before ranks fork, so that they share it.
from torch_5d.core import collectives
from torch_5d.core.mesh import world
from torch_5d.core.rendezvous import start_world
from torch_5d.core.together import RankError
from torch_5d.model import watched
from torch_5d.tensor.loss import ZLoss
from torch_5d.train import optimizer as optimizers
from torch_5d.train.architecture import empty_model
from torch_5d.train.batch_size import rows_at
from torch_5d.train.checkpoints import Checkpoints
from torch_5d.train.data import Batch, Stream, Team
from torch_5d.train.errors import Interruption, RecordError, RunError
from torch_5d.train.job import Job
from torch_5d.train.profiling import profiled
from torch_5d.train.rate import rate_factor
from torch_5d.train.report import Report
from torch_5d.train.sample import sample
from torch_5d.train.stopping import deferring_sigterm

_CALMER = "Try a lower optimizer.lr or a longer warm-up."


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
    empty = empty_model(job.config, recipe.training.dtype)
    try:
        return Trainer(job, parallelize(empty, mesh, job.layout.plan, weights=job.weights)).run()
    except RankError as error:
        raise Interruption(str(error)) from None


class Trainer:
    """What decides a branch here is the same on every rank, so all stop, skip and save together."""

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.recipe, self.model = job, job.recipe, model
        device = torch.device(job.device)
        self.team = Team(dist.get_rank(), dist.get_world_size(), functools.partial(_total, model, device))
        self.report = Report(job, device)
        self.optimizer = optimizers.build(
            model, job.recipe.optimizer, job.undecayed, job.recipe.torch_5d.offload_optimizer
        )
        self.checkpoints = Checkpoints(job, model, self.optimizer, self.report)
        self.progress = self.checkpoints.resume()
        optimizers.configure(self.optimizer, job.recipe.optimizer)
        self.stream = Stream(job.training, self.team, self.progress.data)
        self.skipped = 0  # Steps in a row.
        self.diverged = False  # Whether the last loss was not finite.
        self.save_due = False

    def run(self) -> dict[str, Any]:
        job, first = self.job, self.progress.step + 1
        steps = range(first, self.recipe.training.steps + 1)
        with deferring_sigterm(self.checkpoints.saves) as signalled, self.report.running(self.model, first):
            if first == 1 or not steps:
                self._validate()
            with profiled(self.recipe.profiling, job.traces, steps) as stepped:
                for step in steps:
                    self._step()
                    stepped()
                    if step % self.recipe.validation.freq == 0 or step == steps[-1]:
                        self._validate()
                    self._save_or_stop(signalled(), last=step == steps[-1])
            self.checkpoints.finish()
        return self.report.finish(self.progress, self._sample())

    def _step(self) -> None:
        recipe, model, progress = self.recipe, self.model, self.progress
        rows = rows_at(progress.step + 1, self.job.layout.rows * model.data_size, recipe.torch_5d)
        batch = self._batch(rows)
        progress.advance(rows, self.stream.state())
        z_loss = recipe.torch_5d.z_loss
        loss = model.forward_backward(batch, loss_fn=ZLoss(z_loss) if z_loss else None)
        norm = float(model.clip_grad_norm_(recipe.training.max_norm))
        lr = recipe.optimizer.lr * rate_factor(progress.rate_step, recipe.training.steps, recipe.lr_scheduler)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        self._judge(float(loss), norm)
        with watched(model, "the training loop"):
            self.report.step(progress.step, rows, {"loss": float(loss), "grad_norm": norm, "lr": lr})

    def _batch(self, rows: int) -> Batch | None:
        """A bad line costs no training: the run goes on from here once it is mended."""
        try:
            return self.stream.take(rows, self.model.data_rank, self.model.data_size)
        except RecordError:
            if self.checkpoints.saves and self.progress.step and not self.skipped:
                self.checkpoints.save(self.progress)
                self.checkpoints.settle()
            raise

    def _judge(self, loss: float, norm: float) -> None:
        step, self.diverged = self.progress.step, not math.isfinite(loss)
        self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
        problem = f"The loss is {loss}" if self.diverged else f"The gradient norm is {norm}"
        last = step == self.recipe.training.steps
        if self.skipped > self.recipe.torch_5d.max_skipped_steps or (last and self.diverged):
            self.checkpoints.settle()
            in_a_row = f", after {self.skipped - 1} skipped in a row" if self.skipped > 1 else ""
            raise RunError(f"{problem} at step {step}{in_a_row}. {_CALMER}")
        if self.skipped:
            self.report.skipped(step, problem)

    def _save_or_stop(self, signalled: bool, last: bool) -> None:
        checkpoints, step = self.checkpoints, self.progress.step
        if not checkpoints.saves:
            return
        stopping, writing = self.team.total([signalled, checkpoints.writing])
        if not writing:
            checkpoints.settle()
        # Steps may be skipped because the weights are broken, and then must not push good checkpoints out.
        self.save_due |= checkpoints.is_due(step)
        if (self.save_due and not self.skipped) or ((stopping or last) and not self.diverged):
            self.save_due = False
            checkpoints.save(self.progress)
        if stopping and not last:
            checkpoints.settle()
            kept = f"{checkpoints.newest} is saved" if checkpoints.newest else "Nothing is saved"
            raise RunError(f"Stopped by SIGTERM after step {step}. {kept}. The same command goes on.")

    def _validate(self) -> None:
        data, model, step = self.job.validation, self.model, self.progress.step
        if data is None:
            return
        settings, start = self.recipe.validation, time.perf_counter()
        batches = data.batches(settings.local_batch_size, model.data_rank, model.data_size, self.team)
        total, tokens = 0.0, 0
        for batch in itertools.islice(batches, None if settings.steps == -1 else settings.steps):
            loss = float(model.evaluate(batch))
            counted = int(model.metrics["tokens"])
            total, tokens = total + loss * counted, tokens + counted
        if not math.isfinite(total):
            self.checkpoints.settle()
            raise RunError(f"The held-out loss is {total} at step {step}. {_CALMER}")
        self.report.validation(step, total / max(tokens, 1), time.perf_counter() - start)

    def _sample(self) -> str | None:
        job = self.job
        if not job.prompt:
            return None
        weights = full_state_dict(self.model)
        if dist.get_rank() != 0:
            return None
        return sample(job.config, weights, job.prompt, job.training, job.recipe.debug.seed)


def _total(model: Any, device: torch.device, numbers: list[int]) -> list[int]:
    if dist.get_world_size() == 1:
        return numbers
    with watched(model, "the training loop"):
        own = torch.tensor(numbers, dtype=torch.long, device=device)
        return collectives.all_reduce(own, world()).tolist()
