"""The training loop of one rank, written against the public interface."""

import itertools
import math
import time
from typing import Any

import torch
import torch.distributed as dist

from torch_5d import full_state_dict, init_mesh, parallelize  # Before ranks fork, so that they share it.
from torch_5d.train import recipe as keys
from torch_5d.train.architecture import empty_model
from torch_5d.train.errors import RunError
from torch_5d.train.job import Job
from torch_5d.train.rate import rate_factor
from torch_5d.train.report import Report
from torch_5d.train.sample import sample


def train(job: Job) -> dict[str, Any]:
    """Runs the job, and returns its summary."""
    recipe, steps = job.recipe, job.recipe.training.steps
    mesh = init_mesh(**job.layout.mesh, device=job.device)
    empty = empty_model(job.config, recipe.training.dtype)
    model = parallelize(empty, mesh, job.layout.plan, weights=job.weights)
    optimizer = _optimizer(model, recipe.optimizer)
    batches = job.training.batches(job.layout.rows, model.data_rank, model.data_size)
    report = Report(job, torch.device(job.device))

    with report.running(model):
        _validate(model, job, report, step=0)
        for step in range(1, steps + 1):
            loss = model.forward_backward(next(batches))
            norm = model.clip_grad_norm_(recipe.training.max_norm)
            _require_finite(step, {"loss": float(loss), "gradient norm": float(norm)})
            lr = recipe.optimizer.lr * rate_factor(step, steps, recipe.lr_scheduler)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
            report.step(step, float(loss), float(norm), lr)
            if step % recipe.validation.freq == 0 or step == steps:
                _validate(model, job, report, step)
    return report.finish(_sample(model, job))


def _optimizer(model: torch.nn.Module, settings: keys.Optimizer) -> torch.optim.Optimizer:
    return getattr(torch.optim, settings.name)(
        model.parameters(),
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=settings.implementation == "fused",
        foreach=settings.implementation == "foreach",
    )


def _validate(model: Any, job: Job, report: Report, step: int) -> None:
    if job.validation is None:
        return
    settings, start = job.recipe.validation, time.perf_counter()
    batches = job.validation.batches(settings.local_batch_size, model.data_rank, model.data_size)
    total, tokens = 0.0, 0
    for batch in itertools.islice(batches, None if settings.steps == -1 else settings.steps):
        loss = float(model.evaluate(batch))
        counted = int(model.metrics["tokens"])
        total, tokens = total + loss * counted, tokens + counted
    _require_finite(step, {"held-out loss": total})
    report.validation(step, total / max(tokens, 1), time.perf_counter() - start)


def _require_finite(step: int, values: dict[str, float]) -> None:
    """The values are the same on every rank, so all stop together."""
    for name, value in values.items():
        if not math.isfinite(value):
            raise RunError(
                f"The {name} is {value} at step {step}. Try a lower optimizer.lr or a longer warm-up."
            )


def _sample(model: Any, job: Job) -> str | None:
    if not job.prompt:
        return None
    weights = full_state_dict(model)
    if dist.get_rank() != 0:
        return None
    return sample(job.config, weights, job.prompt, job.training, job.recipe.debug.seed)
