"""Made the runs in this folder. Run it here, with commit 0772fbe installed, and never with a later one."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from torch_5d.cli import main

CONFIG = {"vocab_size": 272, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.2}
RECIPE = """\
[job]
dump_folder = "{name}"
[model]
hf_assets_path = "model"
[checkpoint]
enable = true
initial_load_in_hf = {pretrained}
[training]
dataset_path = "{data}"
global_batch_size = 3
seq_len = 32
steps = 7
mixed_precision_param = "float32"
[optimizer]
lr = 0.01
eps = 1e-3
[lr_scheduler]
warmup_steps = 2
total_steps = 7
[metrics]
log_freq = 1
[torch_5d]
tokenizer = "{tokenizer}"
shuffle = {shuffle}
"""
RUNS = {
    "tuned": {"pretrained": "true", "data": "text.jsonl", "tokenizer": "bytes", "shuffle": "true"},
    "scratch": {"pretrained": "false", "data": "text.jsonl", "tokenizer": "bpe", "shuffle": "false"},
    "chat": {"pretrained": "true", "data": "chat.jsonl", "tokenizer": "bytes", "shuffle": "false"},
}


def train(name, *keys):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["train", f"{name}.toml", "--json", "--device=cpu", *keys]) == 0
    return {step["step"]: step["loss"] for step in json.loads(out.getvalue())["training"]}


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def turns(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


if __name__ == "__main__":
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **CONFIG)).save_pretrained("model")
    write_lines("text.jsonl", ({"text": f"line {7**i}"} for i in range(30)))
    write_lines("chat.jsonl", (turns(f"{i}?", f"It is {7 ** (30 + i)}.") for i in range(20)))
    losses = {}
    for name, values in RUNS.items():
        Path(f"{name}.toml").write_text(RECIPE.format(name=name, **values))
        losses[name] = train(name, "--checkpoint.no_enable")
        train(name, "--training.steps=3")
    assert main(["export", "tuned", "tuned/hf"]) == 0
    # A history that was abandoned at a higher step than the run's.
    train("scratch", "--training.steps=6", "--optimizer.lr=1")
    train("scratch", "--training.steps=4", "--checkpoint.load_step=3")
    shutil.rmtree("scratch/checkpoint/step-3")
    Path("losses.json").write_text(json.dumps(losses, indent=1) + "\n")
