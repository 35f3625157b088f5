"""Kills ranks of `torch-5d train` at random moments, and compares what it ends with to the unbroken run.

    python scripts/soak.py --kills 100

torchrun's agent restarts the ranks. It forks them from this process, so that a restart pays for no imports.
A run has dropout, shuffled epochs, a rising batch and a changing rate, and must end bit for bit the same.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import psutil
import torch
import torch._dynamo  # The first optimizer would import it, in every rank of every attempt.
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from transformers import AutoModelForCausalLM, MixtralConfig

import torch_5d as t5
import torch_5d.train.loop
from torch_5d.cli import main as command

RANKS, KILLS_A_RUN, STEPS_A_KILL = 2, 10, 2
PATIENCE = 120  # Seconds without what is waited for, after which a run counts as hung.
MOMENTS = ("step", "save", "start")
LAYOUTS = {
    "dp": [],
    "dualpipe": ["pipeline_parallel_degree=2", "pipeline_parallel_schedule=dualpipe"],
    "ep": ["expert_parallel_degree=2"],
    "tp": ["tensor_parallel_degree=2"],
    "cp": ["context_parallel_degree=2"],
}
CONFIG = MixtralConfig(
    vocab_size=257,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_local_experts=4,
    attention_dropout=0.1,
)
RECIPE = """
[training]
global_batch_size = 4
seq_len = 16
mixed_precision_param = "float32"
[lr_scheduler]
warmup_steps = 5
[activation_checkpoint]
mode = "none"
[metrics]
log_freq = 1
[checkpoint]
enable = true
interval = 2
keep_latest_k = 2
[torch_5d]
tokenizer = "bytes"
shuffle = true
no_weight_decay = ["norms"]
batch_warmup_start = 2
batch_warmup_steps = 6
"""


class Run:
    """The command under torchrun's agent, in a process of its own."""

    def __init__(self, folder: Path, argv: list[str], steps: int, restarts: int) -> None:
        folder.mkdir()
        self.folder, self.log, self.steps = folder, folder / "log", steps
        self.log.touch()
        argv = [*argv, f"--job.dump_folder={folder}", f"--training.steps={steps}"]
        self.agent = multiprocessing.get_context("fork").Process(target=self._launch, args=(argv, restarts))
        self.agent.start()
        self.dead: set[psutil.Process] = set()

    def _launch(self, argv: list[str], restarts: int) -> None:
        for descriptor in (1, 2):
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), descriptor)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=RANKS,
            run_id="soak",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=restarts,
            start_method="fork",
            logs_specs=DefaultLogsSpecs(log_dir=str(self.folder / "agent")),
        )
        elastic_launch(config, _rank)(argv)

    def kill(self, moment: str, dice: random.Random) -> str | None:
        """Kills a rank of the next attempt. Returns when that was, or None if the run is about to end."""
        self._until(lambda: len(self._ranks()) == RANKS)
        ranks, stale, logged = self._ranks(), self._unfinished(), len(self._logged())
        saves = self._saves()
        if moment == "save":
            self._until(lambda: self._unfinished() - stale or self._ending())
        elif moment == "step":  # After a save, so that later attempts have a checkpoint to go on from.
            self._until(lambda: self._saves() > saves or self._ending())
        time.sleep(dice.uniform(0, {"save": 0.01, "step": 0.1, "start": 0.6}[moment]))
        if self._ending():
            return None
        dice.choice(ranks).kill()
        self.dead |= set(ranks)
        if self._unfinished() - stale:
            return "in a save"
        return "in training" if len(self._logged()) > logged else "while starting or loading"

    def weights(self) -> dict[str, torch.Tensor]:
        self.agent.join(PATIENCE)
        if self.agent.exitcode != 0:
            self._fail("failed or hangs")
        model = AutoModelForCausalLM.from_config(CONFIG)
        t5.load(self.folder / "checkpoint" / f"step-{self.steps}", model)
        return model.state_dict()

    def _ranks(self) -> list[psutil.Process]:
        return [rank for rank in psutil.Process(self.agent.pid).children() if rank not in self.dead]

    def _unfinished(self) -> set[Path]:
        return set(self.folder.glob("checkpoint/.*.partial-*"))

    def _logged(self) -> list[int]:
        return [int(step) for step in re.findall(r"^step +(\d+)  loss", self.log.read_text(), re.MULTILINE)]

    def _saves(self) -> int:
        return self.log.read_text().count("Saved ")

    def _ending(self) -> bool:
        return self.steps in self._logged()

    def _until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self.agent.is_alive() or time.monotonic() > deadline:
                self._fail("ended early or hangs")
            time.sleep(0.003)

    def _fail(self, how: str) -> None:
        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(self.agent.pid).children(), self.agent]:
                process.kill()
        sys.exit(f"{self.log.read_text()[-6000:]}\nThe run {self.folder.name} {how}.")


def _rank(argv: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The agent's handlers come with a fork.
        signal.signal(number, signal.SIG_DFL)
    if status := command(argv):
        sys.exit(status)


def one_run(folder: Path, number: int, kills: int) -> Counter[str]:
    """`number` decides the layout, the way of saving and the moments."""
    dice, moments = random.Random(number), Counter[str]()
    layout, mode = list(LAYOUTS)[number % len(LAYOUTS)], ("disabled", "async")[number % 2]
    argv = ["train", str(folder / "recipe.toml"), "--device=cpu", f"--model.hf_assets_path={folder}"]
    argv += [f"--training.dataset_path={folder / 'data.jsonl'}", f"--checkpoint.async_mode={mode}"]
    argv += [f"--parallelism.{key}" for key in LAYOUTS[layout]]
    steps, name = STEPS_A_KILL * (kills + 2), f"{number}-{layout}-{mode}"
    wanted = Run(folder / f"{name}-unbroken", argv, steps, restarts=0).weights()
    # No restart is spare, so one that fails by itself fails the soak.
    run = Run(folder / name, argv, steps, restarts=kills)
    for kill in range(kills):
        if (when := run.kill(MOMENTS[kill % len(MOMENTS)], dice)) is None:
            break
        moments[when] += 1
    if differing := [key for key, x in run.weights().items() if not torch.equal(x, wanted[key])]:
        sys.exit(f"The run {name} ends with another {differing[0]}.")
    print(f"{name}: the same weights after {steps} steps and {_shown(moments)}", flush=True)
    return moments


def soak(folder: Path, kills: int, seed: int, jobs: int) -> Counter[str]:
    CONFIG.save_pretrained(folder)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "data.jsonl").write_text("".join(f'{{"text": "line {7**i}"}}\n' for i in range(16)))
    moments, numbers = Counter[str](), itertools.count(seed)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        while left := kills - moments.total():  # A run may end before its last kill.
            shares = [min(KILLS_A_RUN, left - done) for done in range(0, left, KILLS_A_RUN)]
            runs = [pool.submit(one_run, folder, next(numbers), share) for share in shares]
            moments += sum((run.result() for run in runs), Counter())
    return moments


def _shown(moments: Counter[str]) -> str:
    return f"{moments.total()} kills: {', '.join(f'{n} {when}' for when, n in sorted(moments.items()))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first run's number")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    args = parser.parse_args()
    AutoModelForCausalLM.from_config(CONFIG)  # Imports the model's code.
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        print(_shown(soak(Path(folder), max(args.kills, 0), args.seed, max(args.jobs, 1))))


if __name__ == "__main__":
    main()
