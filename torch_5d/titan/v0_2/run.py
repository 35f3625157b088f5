"""One rank of `torch-5d train --trainer torchtitan`."""

import contextlib
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torchtitan.tools.logging import init_logger, logger
from torchtitan.train import Trainer

from torch_5d.core.mesh import fit
from torch_5d.recipe import command
from torch_5d.recipe.errors import RunError
from torch_5d.recipe.settings import degrees_of
from torch_5d.titan import release
from torch_5d.titan.v0_2 import config, data
from torch_5d.titan.v0_2.families import data_sections

_NAMES = {"loss": "loss_metrics/global_avg_loss", "grad_norm": "grad_norm", "lr": "lr"}


class _Record:
    """One of torchtitan's metric loggers, in front of the others. All ranks see the same loss and norm."""

    def __init__(self, others: Any, ranks: int) -> None:
        self.others, self.ranks, self.close = others, ranks, others.close
        self.training: list[dict[str, float]] = []
        self.validation: list[dict[str, float]] = []

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self.others.log(metrics, step)
        if "validation_metrics/loss" in metrics:
            self.validation.append({"step": step, "loss": metrics["validation_metrics/loss"]})
            return
        row = {name: metrics[theirs] for name, theirs in _NAMES.items()}
        if not math.isfinite(row["loss"] + row["grad_norm"]):
            raise RunError(
                f"Step {step} has the loss {row['loss']} and the gradient norm {row['grad_norm']}."
            )
        self.training.append(
            {"step": step, **row, "tokens_per_second": metrics["throughput(tps)"] * self.ranks}
        )


def train(recipe: Path, overrides: dict[str, str], device: str) -> dict[str, Any]:
    """Reads the recipe anew: torchtitan's merged config cannot be pickled for a spawned rank."""
    if device == "cpu":
        release.use_cpu()
    job, _ = config.read(recipe, overrides)
    config.check(job, ranks := int(os.environ.get("WORLD_SIZE", 1)))
    mesh = fit(degrees_of(job), ranks)
    init_logger()
    logger.setLevel(logging.INFO if command.is_first_rank() else logging.ERROR)
    if not command.is_joined():
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    for name, section in data_sections(job).items():
        data.check(name, section, mesh["dp_replicate"] * mesh["dp"])
    trainer = Trainer(job)
    record = trainer.metrics_processor.logger = _Record(trainer.metrics_processor.logger, ranks)
    with contextlib.closing(trainer):
        if job.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save(0, last_step=True)
        else:
            trainer.train()
    return {
        "trainer": f"torchtitan {release.installed()}",
        "world_size": ranks,
        "mesh": mesh,
        "training": record.training,
        "validation": record.validation,
    }
