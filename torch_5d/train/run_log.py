"""What a run tells: a progress bar or plain lines, charts, and the summary that `--json` prints."""

import contextlib
import dataclasses
import json
import math
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from tqdm import tqdm

from torch_5d.recipe.described import initial_checkpoint
from torch_5d.recipe.identity import RANDOM, RunIdentity
from torch_5d.recipe.progress import Progress
from torch_5d.train import metrics
from torch_5d.train.charts import TensorBoard, WeightsAndBiases
from torch_5d.train.data import Batch, Rows
from torch_5d.train.job import Job

# torchtitan's tags where it has the same quantity, so that runs of both share a chart.
_TAGS = {
    "loss": "loss_metrics/global_avg_loss",
    "mtp_loss": "loss_metrics/mtp_loss",
    "grad_norm": "grad_norm",
    "lr": "lr",
    "batch_size": "batch_size",
    "tokens_per_second": "tokens_per_second",
    "mfu_percent": "mfu(%)",
    "memory_gib": "memory/peak(GiB)",
}


class RunLog:
    """Every rank makes the same calls, and rank 0 writes. No failure to tell something ends a run."""

    def __init__(self, job: Job, run: RunIdentity, device: torch.device) -> None:
        self.job, self.run, self.device = job, run, device
        self.is_first = dist.get_rank() == 0
        self.peak = metrics.peak(device, job.layout.plan.param_dtype or torch.float32)
        self.summary: dict[str, Any] = {
            "run": run.id,
            "world_size": dist.get_world_size(),
            "mesh": job.layout.mesh,
            "parameters": job.parameters,
            "trained_parameters": job.trained,
            "peak_flops": self.peak.flops,
            "peak_source": self.peak.source,
            "training": [],
            "validation": [],
            "skipped": [],
            "sample": None,
            "export": None,
        }
        self.charts: list[Any] = []
        self.bar: tqdm | None = None
        self.since, self.rows = time.perf_counter(), 0
        self.flops = 0  # Of this rank's batches since the last logged step.
        self.first = 1

    @contextlib.contextmanager
    def running(self, model: torch.nn.Module, first: int) -> Iterator[None]:
        job, steps, self.first = self.job, self.job.recipe.training.steps, first
        self.say(job.recipe.job.description, str(model), *self._banner())
        if first > steps:
            key = "torch_5d.epochs" if job.recipe.torch_5d.epochs else "training.steps"
            self.say(f"The run has had {first - 1} steps, so nothing is trained. Raise {key} to go on.")
        self._show_keys()
        if self.is_first and job.tensorboard:
            self._open_chart(TensorBoard, job.tensorboard)
        if self.is_first and job.recipe.metrics.enable_wandb:
            self._open_chart(WeightsAndBiases, job.recipe, self.run.id)
        if self.is_first and sys.stdout.isatty():
            self.bar = tqdm(total=steps, initial=first - 1, unit="step", file=sys.stdout, dynamic_ncols=True)
        self.since = time.perf_counter()
        failed = True
        try:
            yield
            failed = False
        finally:
            if self.bar is not None:
                self.bar.close()
            for chart in list(self.charts):
                with self._using(type(chart)):
                    chart.close(failed)

    def _banner(self) -> list[str]:
        job, recipe, origins = self.job, self.job.recipe, self.job.source.origins
        weights = (
            f"random, from debug.seed = {recipe.debug.seed}"
            if self.run.start == RANDOM
            else origins["weights"]
        )
        tokenizer = recipe.torch_5d.tokenizer or origins["tokenizer"] or "bytes"
        if not job.training.encoder.needs_tokenizer:
            tokenizer = "none, since the data holds tokens"
        trained = f", of which {job.trained:,} train" * (job.trained < job.parameters)
        keeps = "not saved"
        if job.checkpoints and not recipe.checkpoint.load_only:
            keeps = f"{job.checkpoints}, every {recipe.checkpoint.interval} steps and at the end"
        return [
            f"Starting weights: {initial_checkpoint(recipe) or weights}",
            f"Tokenizer: {tokenizer}",
            *(data.describe() for data in (job.training, job.validation) if data),
            f"Checkpoints: {keeps}",
            f"{job.parameters:,} parameters{trained}; {recipe.training.steps} steps of "
            f"{job.layout.rows * job.layout.data_size} rows of {job.training.length} tokens",
            f"MFU is a share of {self.peak.flops / 1e12:.3g} TFLOP/s: {self.peak.source}",
        ]

    def _show_keys(self) -> None:
        """Only now, so that a job that is refused does not write over the running one's."""
        keys = self.job.recipe.job
        text = json.dumps(dataclasses.asdict(self.job.recipe), indent=2, default=str)
        if keys.print_config:
            self.say(text)
        if keys.save_config_file and self.is_first:
            path = Path(keys.dump_folder, keys.save_config_file).expanduser()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text + "\n")
            except OSError as error:
                self.warn(f"job.save_config_file cannot be written: {error}.")

    def say(self, *lines: str) -> None:
        self._write("\n".join(filter(None, lines)), sys.stdout)

    def warn(self, text: str) -> None:
        self._write(f"warning: {text}", sys.stderr)

    def _write(self, text: str, file: TextIO) -> None:
        if self.is_first and text:
            with contextlib.suppress(OSError):
                tqdm.write(text, file=file)
                file.flush()

    def exported(self, folder: Path) -> None:
        self.summary["export"] = str(folder)
        self.say(f"Exported {folder}")

    def skipped(self, step: int, problem: str) -> None:
        self.summary["skipped"].append(step)
        self.warn(f"{problem} at step {step}. The step is skipped.")

    def count(self, batch: Batch) -> None:
        """This data rank's share of a step."""
        self.flops += batch["input_ids"].numel() * self.job.flops_per_token
        self.flops += metrics.attention_flops(self.job.config, batch)

    def step(self, step: int, rows: int, values: dict[str, float]) -> None:
        self.rows += rows
        if self.bar is not None:
            self.bar.update()
        recipe = self.job.recipe
        if step % recipe.metrics.log_freq and step not in (self.first, recipe.training.steps):
            return
        loss, grad_norm, lr = values["loss"], values["grad_norm"], values["lr"]
        values = values | {"batch_size": rows} | self._speed()
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self.summary["training"].append({"step": step} | finite)  # JSON has no NaN.
        self._plot({_TAGS[name]: value for name, value in values.items()}, step)
        speed = "{tokens_per_second:,.0f} tokens/s  MFU {mfu_percent:.1f}%".format(**values)
        further = f"  mtp {values['mtp_loss']:.4f}" if "mtp_loss" in values else ""
        if self.bar is not None:
            self.bar.set_postfix_str(f"loss {loss:.3f}  {speed}")
        else:
            self.say(
                f"step {step:>{len(str(recipe.training.steps))}}  loss {loss:.4f}{further}  "
                f"norm {grad_norm:.3f}  lr {lr:.2e}  {speed}  {values['memory_gib']:.2f} GiB"
            )

    def validation(self, step: int, loss: float, seconds: float) -> None:
        self.since += seconds  # Speed is that of training alone.
        self.summary["validation"].append({"step": step, "loss": loss})
        self._plot({"validation_metrics/loss": loss}, step)
        self.say(f"step {step:>{len(str(self.job.recipe.training.steps))}}  held-out loss {loss:.4f}")

    def finish(self, progress: Progress, stream: Rows, sample: str | None) -> None:
        self.say(stream.totals())
        if (held_out := self.summary["validation"]) and held_out[0]["step"] == 0:
            self.say(f"\nHeld-out loss: {held_out[0]['loss']:.4f} before, {held_out[-1]['loss']:.4f} after")
        if sample is not None:
            # A model may emit anything, a terminal's control codes included.
            shown = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in sample)
            lines = [part for line in shown.splitlines() for part in textwrap.wrap(line, 96)]
            self.say("Sample:", textwrap.indent("\n".join(lines), "    "))
        self.summary |= {
            "sample": sample,
            "step": progress.step,
            "rows": progress.rows,
            "data": stream.summary(),
        }

    def _speed(self) -> dict[str, float]:
        """Since the last logged step, over all ranks."""
        job, memory = self.job, metrics.peak_memory_gib(self.device)
        flops = job.layout.data_size * metrics.mean_over_ranks(self.device, self.flops)
        now = time.perf_counter()
        rate = self.rows * job.training.length / (now - self.since)
        mfu = 100 * flops / (now - self.since) / self.peak.flops
        self.since, self.rows, self.flops = now, 0, 0
        return {"tokens_per_second": rate, "mfu_percent": mfu, "memory_gib": memory}

    def _open_chart(self, kind: Any, *arguments: Any) -> None:
        with self._using(kind):
            self.charts.append(chart := kind(*arguments))
            self.say(f"{kind.NAME}: {chart.place}")

    def _plot(self, values: dict[str, float], step: int) -> None:
        for chart in list(self.charts):
            with self._using(type(chart)):
                chart.plot(values, step)

    @contextlib.contextmanager
    def _using(self, kind: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A writer raises whatever its file system or its server does.
            self.charts = [chart for chart in self.charts if not isinstance(chart, kind)]
            self.warn(f"{kind.FAILURE}, so the run goes on without that: {error}.")
