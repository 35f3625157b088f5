"""Pretrained models as people publish them, and recipes that start from them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny
from torch_5d.cli import main
from torch_5d.planner.report.files import as_toml
from torch_5d.recipe.reader import read_recipe

GENERATION = '{"eos_token_id": [2, 7], "do_sample": true, "temperature": 0.6}\n'


def save_tokenizer(folder, size=30):
    words = ["<unk>", "<s>", "</s>", "a", *(f"w{i}" for i in range(4, size))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def publish(folder, model=None, change=dict, **options):
    """`change` maps the stored tensors to others."""
    (model or tiny.tiny("llama", **options)).save_pretrained(folder)
    save_file(change(tensors_in(folder)), folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(folder)
    (folder / "generation_config.json").write_text(GENERATION)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    (folder / "LICENSE").write_bytes("© The authors\r\n".encode("latin-1"))
    return folder


def edit_config(folder, without=(), **values):
    stored = json.loads((folder / "config.json").read_text()) | values
    (folder / "config.json").write_text(json.dumps({k: x for k, x in stored.items() if k not in without}))


def tensors_in(folder):
    return {key: x.clone() for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def side_files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if ".safetensors" not in path.name}


def assert_same_model(export, source):
    assert side_files_in(export) == side_files_in(source)
    torch.testing.assert_close(tensors_in(export), tensors_in(source), rtol=0, atol=0)


def recipe_file(folder, keys):
    """One step at a rate of 0 from the model in `folder / "model"`. A key of None is left out."""
    words = " ".join(f"w{4 + i * 7 % 26}" for i in range(15))
    (folder / "train.jsonl").write_text(f"{json.dumps({'text': words})}\n" * 8)
    base = {
        "job.dump_folder": str(folder / "run"),
        "model.hf_assets_path": str(folder / "model"),
        "checkpoint.initial_load_in_hf": True,
        "checkpoint.last_save_in_hf": True,
        "training.dataset_path": str(folder / "train.jsonl"),
        "training.local_batch_size": 2,
        "training.seq_len": 16,
        "training.steps": 1,
        "training.mixed_precision_param": "float32",
        "optimizer.lr": 0.0,
    }
    tables = {}
    for key, value in (base | keys).items():
        *sections, name = key.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    (folder / "recipe.toml").write_text(as_toml([], tables))
    return str(folder / "recipe.toml")


def recipe_of(folder, keys):
    return read_recipe(recipe_file(folder, keys), {})[0]


def train(folder, keys=None):
    return main(["train", recipe_file(folder, keys or {}), "--device", "cpu"])
