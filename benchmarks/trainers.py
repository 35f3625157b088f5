"""Times an optimizer step of TRL's trainers on two CPU ranks, stock and ours, on the real batches.

    make bench-trainers
    make bench-trainers ARGS="--cases sft --rounds 7 --no-checkpointing"

Every contender runs its own `train()`, which waits between steps. GRPO's samples are fixed, so that its
time is that of the training step alone.
"""

import argparse
import contextlib
import gc
import itertools
import os
import queue
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.step import meters

CASES = {"sft": "chat", "dpo": "pairs", "grpo": "answers"}
_COLUMNS = [
    "trainer",
    "stock TRL",
    "its faster form",
    "its seconds",
    "ours",
    "speed-up (range)",
    "its MiB",
    "ours",
]
_FORMS = ("DDP", "FSDP2")
_STEPS = 100  # More than are ever taken. Each is an epoch.


def _rows(case):
    """Of both data ranks: each one's ids without padding, and where its answer starts."""
    batch = case.sample
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        yield ids[ids > 0].tolist(), int((labels < 0).long().argmin())


def _text(ids):
    return "".join(f" w{x}" for x in ids)


def _tokenizer(vocabulary):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{x}": x for x in range(vocabulary)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w0")


def _sft(case, packing=False, padding_free=False):
    import trl
    from datasets import Dataset

    data = Dataset.from_list([{"input_ids": x, "labels": [-100] * n + x[n:]} for x, n in _rows(case)])
    rows, length = len(data), case.sample["input_ids"].size(1)
    if packing:  # At the length that pads least, with as many rows for each rank.
        counts = {n: len(trl.pack_dataset(data, n)) for n in range(length, 2 * length, 8)}
        length, rows = min(((n, x) for n, x in counts.items() if x % 2 == 0), key=lambda x: x[0] * x[1])
    settings = {"packing": packing, "padding_free": padding_free, "max_length": length if packing else None}
    return "SFT", settings | {"per_device_train_batch_size": rows // 2}, {"train_dataset": data}


def _dpo(case):
    from datasets import Dataset

    rows = list(_rows(case))
    pairs = [  # TRL ends each answer with a token of its own.
        {"prompt": _text(a[:n]), "chosen": _text(a[n:-1]) + " ", "rejected": _text(b[n:-1]) + " "}
        for (a, n), (b, _) in zip(rows[0::2], rows[1::2], strict=True)
    ]
    return (
        "DPO",
        {"per_device_train_batch_size": len(pairs) // 2},
        {"train_dataset": Dataset.from_list(pairs)},
    )


def _grpo(case):
    from datasets import Dataset

    rows = list(_rows(case))
    count = len(rows) // 2

    def rollout(prompts, trainer):
        own = rows[trainer.accelerator.process_index * count :][:count]
        found = {"prompt_ids": [x[:n] for x, n in own], "completion_ids": [x[n:] for x, n in own]}
        return found | {"logprobs": None}

    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    data = Dataset.from_list([{"prompt": _text(x[:n])} for x, n in rows[::count]])
    settings = {"per_device_train_batch_size": count, "num_generations": count, "shuffle_dataset": False}
    return "GRPO", settings, {"train_dataset": data, "rollout_func": rollout, "reward_funcs": reward}


def _contender(setup, form, folder, checkpointing):
    """Builds a trainer on this rank, and returns its step. `form` is DDP, FSDP2 or ours."""
    import torch.distributed as dist
    import transformers
    import trl

    import torch_5d as t5
    from benchmarks.step.real import VOCABULARY
    from torch_5d import trainers

    name, settings, given = setup()
    args = getattr(trl, f"{name}Config")(
        f"{folder}/out",
        max_steps=_STEPS,
        learning_rate=1e-4,
        train_sampling_strategy="sequential",
        activation_checkpointing=checkpointing,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        log_level="error",
        ddp_find_unused_parameters=False,
        pad_to_multiple_of=None,  # TRL's 128 suits a GPU's kernels, and here would only add to its work.
        use_cpu=True,
        bf16=False,
        **settings,
    )
    layout = {"distributed_config": transformers.distributed.DistributedConfig(fsdp_size=2)}
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained, folder, **layout if form == "FSDP2" else {}
    )
    given |= {"ref_model": load()} if name == "DPO" else {}
    given |= {"mesh": t5.init_mesh(device="cpu"), "plan": t5.Plan(zero=1)} if form == "ours" else {}
    allowed, done = threading.Semaphore(0), queue.Queue()

    class Pausing(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            done.put(None)
            allowed.acquire()

        def on_log(self, *_, logs, **__):
            done.put(logs)
            allowed.acquire()

    kind = getattr(trainers if form == "ours" else trl, f"{name}Trainer")
    trainer = kind(load(), args=args, processing_class=_tokenizer(VOCABULARY), callbacks=[Pausing], **given)
    trainer.remove_callback(transformers.PrinterCallback)

    def train():
        try:
            trainer.train()
        except Exception as error:
            done.put(error)

    def wait():
        if isinstance(logs := done.get(), Exception):
            raise logs
        return logs

    def step():
        allowed.release()
        logs = wait()
        return logs["loss"] / dist.get_world_size(), {"norm": logs["grad_norm"]}

    threading.Thread(target=train, daemon=True).start()
    wait()
    return step


def _race(name, folder, rounds, checkpointing):
    from benchmarks.step import real
    from benchmarks.step.team import Failed, Team
    from benchmarks.timing import spread

    case = real.CASES[CASES[name]]
    case.build().save_pretrained(folder)
    setup = partial({"sft": _sft, "dpo": _dpo, "grpo": _grpo}[name], case)
    ways = {"default": setup}
    if name == "sft":
        ways |= {way: partial(setup, **{way: True}) for way in ("packing", "padding_free")}

    def started(setup, form):
        """A first step warms up. The second has the optimizer's state, and so the peak."""
        team = Team(partial(_contender, setup, form, folder, checkpointing))
        stack.enter_context(contextlib.closing(team))
        return team, [team.step(), team.step()]

    with contextlib.ExitStack() as stack:
        teams = {}
        teams["ours"], expected = started(setup, "ours")
        for way, form in itertools.product(ways, _FORMS):
            teams[way, form], first = started(ways[way], form)
            for ours, theirs in zip(expected, first, strict=True):
                pairs = (ours.loss, theirs.loss), (ours.metrics["norm"], theirs.metrics["norm"])
                if any(abs(a - b) > 1e-3 * abs(a) + 1e-6 for a, b in pairs):
                    raise Failed(f"{name} ({way}, {form}) has another loss or norm than ours: {pairs}.")
        steps = {who: [] for who in teams}
        for turn in range(rounds):
            for who in list(teams)[:: (-1) ** turn]:
                steps[who].append(teams[who].step())
    middle = {who: median(x.seconds for x in found) for who, found in steps.items()}
    peak = {who: max(x.memory for x in found) for who, found in steps.items()}
    for way in ways:
        stock = [(way, form) for form in _FORMS]
        fastest, leanest = min(stock, key=middle.get), min(stock, key=peak.get)
        ratios = [a.seconds / b.seconds for a, b in zip(steps[fastest], steps["ours"], strict=True)]
        seconds = [f"{middle[who]:.2f}" for who in (fastest, "ours")]
        memory = [f"{peak[who] / 2**20:,.0f}" for who in (leanest, "ours")]
        print(f"| {' | '.join([name.upper(), *fastest, *seconds, spread(ratios), *memory])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, choices=range(1, _STEPS - 2), default=5, metavar="N")
    parser.add_argument("--no-checkpointing", action="store_true", help="TRL's default recomputes each block")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder is None:
        with tempfile.TemporaryDirectory() as folder:
            # With one arena, the thread that trains has the heap that the meters keep.
            quiet = {
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "TRL_EXPERIMENTAL_SILENCE": "1",
                "MALLOC_ARENA_MAX": "1",
            }
            command = [sys.executable, "-m", "benchmarks.trainers", *sys.argv[1:], "--folder", folder]
            return subprocess.run(command, env=meters.preloaded(folder) | quiet).returncode
    import datasets
    import transformers.distributed

    from torch_5d.trainers import GRPOTrainer, SFTTrainer  # noqa: F401  Before the ranks are forked.

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    gc.freeze()
    print(f"| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}", flush=True)
    for name in args.cases:
        _race(name, args.folder, args.rounds, not args.no_checkpointing)


if __name__ == "__main__":
    sys.exit(main())
