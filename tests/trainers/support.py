"""Tiny models, a tokenizer and data sets for each trainer, and the same run by ours and by the stock one."""

import contextlib
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import torch_5d as t5
from tests import tiny
from tests.ranks import RanksTest
from torch_5d import trainers

os.environ["CI"] = "1"  # TRL then sends no telemetry.
disable_progress_bars()
transformers.logging.disable_progress_bar()

MESH = ("pp", "dp_replicate", "dp", "cp", "tp")
WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(35))]
BATCH = 4  # rows of all data ranks, in each of a step's two batches
CONFIGS = {
    "Trainer": transformers.TrainingArguments,
    "SFTTrainer": trl.SFTConfig,
    "DPOTrainer": trl.DPOConfig,
    "RewardTrainer": trl.RewardConfig,
    "GRPOTrainer": trl.GRPOConfig,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def dataset(kind, rows=32, seed=0):
    draw = random.Random(seed)

    def text(most):
        return "".join(f" {word}" for word in draw.choices(WORDS[2:], k=draw.randint(2, most)))

    def record():
        if kind == "Trainer":
            return {"input_ids": draw.choices(range(2, 37), k=draw.randint(3, 14)), "unused": "text"}
        answers = {"SFTTrainer": ["completion"], "GRPOTrainer": []}.get(kind, ["chosen", "rejected"])
        margin = {"margin": draw.random()} if kind == "RewardTrainer" else {}
        return {"prompt": text(9), **{key: text(6) for key in answers}, **margin}

    return Dataset.from_list([record() for _ in range(rows)])


def fixed_samples(prompts, trainer):
    """Each depends only on the step and on its place among the samples of all processes."""
    first = trainer.accelerator.process_index * len(prompts)
    draws = [random.Random(f"{trainer.state.global_step} {first + i}") for i in range(len(prompts))]
    completions = [[*draw.choices(range(2, 37), k=draw.randint(1, 6)), 1] for draw in draws]
    ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


def low_ids(completion_ids, **_):
    return [sum(x < 15 for x in ids) / len(ids) for ids in completion_ids]


def lora(**options):
    return LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)


@contextlib.contextmanager
def alone():
    """accelerate takes this rank for a whole job."""
    with mock.patch.dict(os.environ):
        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        yield


def make(kind, model, out, layout=None, given=None, base=None, **settings):
    """Ours over `layout`, or with none the stock trainer. `given` are the constructor's arguments."""
    extra, data_ranks = {}, 1
    if layout is not None:
        mesh = t5.init_mesh(device="cpu", **{key: x for key, x in layout.items() if key in MESH})
        extra = {"mesh": mesh, "plan": t5.Plan(**{key: x for key, x in layout.items() if key not in MESH})}
        data_ranks = mesh["dp"].size() * mesh["dp_replicate"].size()
    common = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "gradient_accumulation_steps": 2}
    common |= {f"per_device_{x}_batch_size": BATCH // data_ranks for x in ("train", "eval")}
    common |= {
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    named = {"model": str(model), "train_dataset": dataset(kind), "processing_class": tokenizer()}
    if kind == "Trainer":
        named["model"] = transformers.AutoModelForCausalLM.from_pretrained(model)
        named["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    if kind == "GRPOTrainer":
        common |= {"num_generations": 4, "max_completion_length": 7}
        named |= {"reward_funcs": low_ids, "rollout_func": fixed_samples}
    home = trainers if layout is not None else transformers if kind == "Trainer" else trl
    chosen = getattr(home, kind)
    chosen = type("Own", (base, chosen), {}) if base else chosen
    trainer = chosen(args=CONFIGS[kind](str(out), **common | settings), **named | (given or {}), **extra)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def saved_weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def logged(trainer, without=()):
    """All that it logged but times, by step and name."""
    timed = ("time", "per_second", "flos", *without)
    history = trainer.state.log_history
    return {(x["step"], key): v for x in history for key, v in x.items() if not any(t in key for t in timed)}


def assert_same_updates(ours, theirs, start):
    assert ours.keys() == theirs.keys() == start.keys()
    whole = torch.stack([(theirs[key] - start[key]).norm() for key in start]).norm()
    assert whole > 1e-3
    for key, expected in theirs.items():
        error, update = (ours[key] - expected).norm(), (expected - start[key]).norm()
        # Weights are near 1, so each step rounds them by 1e-7.
        allowed = 1e-4 * update + 1e-6 * whole + 2e-7 * expected.norm()
        assert error <= allowed, f"{key} is off by {error:.3g}, after an update of {update:.3g}"


class TrainersTest(RanksTest):
    def folder(self):
        """The same on all ranks."""
        names = [tempfile.mkdtemp() if self.rank == 0 else None]
        dist.broadcast_object_list(names)
        if self.rank == 0:
            self.addCleanup(shutil.rmtree, names[0], ignore_errors=True)
        return Path(names[0])

    def stored(self, family="llama", classes=0, **overrides):
        """A folder with a model."""
        folder = self.folder()
        if self.rank == 0:
            model = tiny.tiny(family, pad_token_id=0, eos_token_id=1, **overrides)
            if classes:
                model.config.num_labels = classes
                model = transformers.AutoModelForSequenceClassification.from_config(model.config)
            tiny.randomise(model).save_pretrained(folder)
        dist.barrier()
        return folder

    def assert_trains_as_stock(self, kind, layout, model=None, given=dict, without=(), base=None, **settings):
        """In its saved weights and in all that it logs. `given()` makes the constructor's arguments."""
        model, out = model or self.stored(classes=int(kind == "RewardTrainer")), self.folder()
        ours = make(kind, model, out / "ours", layout, given(), base, **settings)
        ours.train()
        ours.save_model()
        if self.rank == 0:
            with alone():
                stock = make(kind, model, out / "stock", None, given(), base, **settings)
                stock.save_model(out / "start")
                stock.train()
                stock.save_model()
            assert_same_updates(*(saved_weights(out / name) for name in ("ours", "stock", "start")))
            self.assertEqual(logged(ours, without), logged(stock, without), rtol=1e-3, atol=1e-5)
        dist.barrier()
        return ours
