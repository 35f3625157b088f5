"""Real torchtitan runs on CPU ranks.

torchtitan keeps state in its modules and takes seconds to import. So one worker process imports it, and
forks fresh ranks for each run, which a `RanksTest` would share.
"""

import atexit
import functools
import json
import multiprocessing
import random
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

LENGTH, ROWS, WORDS = 16, 8, 61
SHORT = {
    "pp": "parallelism.pipeline_parallel_degree",
    "replicas": "parallelism.data_parallel_replicate_degree",
    "cp": "parallelism.context_parallel_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "etp": "parallelism.expert_tensor_parallel_degree",
    "schedule": "parallelism.pipeline_parallel_schedule",
    "microbatch": "parallelism.pipeline_parallel_microbatch_size",
    "rows": "training.local_batch_size",
    "recompute": "activation_checkpoint.mode",
}


def write_assets(folder):
    """Two documents fill each row, and the file one step, so that every layout reads the same batch."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(WORDS))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "data"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    dice, free = random.Random(0), LENGTH + 1 - 4
    sizes = [n for first in dice.choices(range(1, free), k=ROWS) for n in (first, free - first)]
    lines = [json.dumps({"text": " ".join(dice.choices(words[3:], k=n))}) for n in sizes]
    (folder / "data/train.jsonl").write_text("\n".join(lines) + "\n")


@functools.cache
def assets():
    folder = Path(tempfile.mkdtemp(prefix="titan-tests-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write_assets(folder)
    return folder


def keys_of(model, **changes):
    """`model` is `name/flavor`. A change is a key of SHORT or of [torch_5d], or `section__key`."""
    name, flavor = model.split("/")
    keys = {
        "job.dump_folder": tempfile.mkdtemp(dir=assets()),
        "model.name": name,
        "model.flavor": flavor,
        "model.hf_assets_path": str(assets() / "tokenizer"),
        "training.dataset_path": str(assets() / "data"),
        "training.seq_len": LENGTH,
        "training.global_batch_size": ROWS,
        "training.local_batch_size": ROWS,
        "training.steps": 2,
        "training.mixed_precision_param": "float32",
        "lr_scheduler.warmup_steps": 1,
        "metrics.log_freq": 1,
        "activation_checkpoint.mode": "none",
        "debug.seed": 0,
    }
    for key, value in changes.items():
        keys[SHORT.get(key) or (key.replace("__", ".") if "__" in key else f"torch_5d.{key}")] = value
    return keys


def toml(keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def recipe(keys):
    path = Path(keys["job.dump_folder"], "recipe.toml")
    path.write_text(toml(keys))
    return path


def validating(rows=ROWS):
    return {
        "validation__enable": True,
        "validation__dataset": "c4_test",
        "validation__dataset_path": str(assets() / "data"),
        "validation__seq_len": LENGTH,
        "validation__local_batch_size": rows,
        "validation__steps": 1,
        "validation__freq": 2,
    }


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def _call(name, folder, *args):
    from tests.titan import worker

    worker.prepare(folder)
    return getattr(worker, name)(*args)


def in_worker(name, *args):
    return _worker().submit(_call, name, assets(), *args).result()


def _trained(keys, ranks, **options):
    in_worker("train", recipe(keys), ranks, options)
    return joined(Path(keys["job.dump_folder"]), ranks)


def joined(folder, ranks):
    """The ranks' results as one. All of them must have logged the same."""
    paths = [folder / f"rank{rank}.pt" for rank in range(ranks)]
    pieces = [torch.load(path) for path in paths]
    whole = pieces[0]
    for piece in pieces[1:]:
        assert piece["metrics"] == whole["metrics"]
        for kind in ("gradients", "state"):
            whole[kind] |= piece[kind]
    for path in paths:
        path.unlink()
    return whole


def plugged(model, ranks, ignores=False, **changes):
    """Through torchtitan's own parser and hooks."""
    hooks = dict.fromkeys(("experimental.custom_import", "job.custom_config_module"), "torch_5d.titan")
    return _trained(keys_of(model, **changes) | hooks, ranks, ignores=ignores)


def alone(model, ignores=False, balance_loss=0.0, **changes):
    """torchtitan in one process, without the plug-in."""
    return _alone(model, ignores, balance_loss, tuple(changes.items()))


@functools.cache
def _alone(model, ignores, balance_loss, changes):
    return _trained(
        keys_of(model, **dict(changes)), 1, alone=True, ignores=ignores, balance_loss=balance_loss
    )


def assert_same_metrics(got, want):
    assert got.keys() == want.keys()
    for key, value in want.items():
        assert abs(got[key] - value) <= 1e-4 * abs(value), (key, got, want)


def assert_same(got, want):
    """Every step's loss and norm, the first step's raw gradients, and the balancing biases at the end."""
    assert_same_metrics(got["metrics"], want["metrics"])
    assert got["gradients"].keys() == want["gradients"].keys()
    whole = torch.stack([x.norm() for x in want["gradients"].values()]).norm()
    for name, x in want["gradients"].items():
        assert (got["gradients"][name] - x).norm() <= 1e-4 * x.norm() + 1e-6 * whole, name
    torch.testing.assert_close(got["state"], want["state"], rtol=0, atol=1e-7)
