"""Where a run's metrics are plotted: TensorBoard, and Weights & Biases."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from torch_5d.recipe.keys import Recipe


class TensorBoard:
    NAME, FAILURE = "TensorBoard", "TensorBoard's files cannot be written"

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.place, self._writer = str(folder), SummaryWriter(str(folder))

    def plot(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """wandb's own environment variables choose the project, the entity, the run's name and the mode."""

    NAME, FAILURE = "Weights & Biases", "The metrics cannot be sent to Weights & Biases"

    def __init__(self, recipe: Recipe, run_id: str) -> None:
        import wandb

        (folder := Path(recipe.job.dump_folder).expanduser()).mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "torch-5d"),
            id=os.environ.get("WANDB_RUN_ID", run_id),
            dir=os.environ.get("WANDB_DIR", folder),
            resume="allow",
            config=dataclasses.asdict(recipe),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        # wandb drops values at or below its own last step, which a run that resumes has passed before.
        self._run.define_metric("*", step_metric="step")
        self.place = self._run.dir if self._run.offline else self._run.url

    def plot(self, values: Mapping[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def close(self, failed: bool) -> None:
        import wandb

        wandb.teardown(int(failed))  # A forked rank runs no exit handler, which would send what is left.
