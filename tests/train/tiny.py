"""A recipe that trains in a second, and the same training by plain transformers."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from torch_5d.recipe.reader import read_recipe
from torch_5d.train.job import prepare

CONFIG = {
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}
RECIPE = """
[job]
dump_folder = '{folder}/outputs'
[model]
hf_assets_path = '{folder}/model'
[checkpoint]
enable = false
initial_load_in_hf = true
[training]
dataset_path = '{folder}/train.jsonl'
local_batch_size = 2
global_batch_size = 4
seq_len = 16
steps = 3
max_norm = 0.5
mixed_precision_param = "float32"
[optimizer]
lr = 0.01
eps = 1e-3
[lr_scheduler]
warmup_steps = 2
[validation]
enable = true
dataset_path = '{folder}/held_out.txt'
local_batch_size = 2
[metrics]
log_freq = 1
[torch_5d]
tokenizer = "bytes"
sample_prompt = "line"
"""


def write_recipe(folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **CONFIG)).save_pretrained(
        folder / "model"
    )
    lines = [json.dumps({"text": f"line {7**i}"}) for i in range(30)]
    (folder / "train.jsonl").write_text("\n".join(lines))
    (folder / "held_out.txt").write_text("line 12345 " * 6)
    (folder / "recipe.toml").write_text(RECIPE.format(folder=folder))
    return str(folder / "recipe.toml")


def job_of(recipe, overrides=None, world_size=1):
    return prepare(*read_recipe(recipe, overrides or {}), world_size, "cpu")


def plain_run(recipe, rows=(4, 4, 4), z_loss=0.0, undecayed=()):
    """Each step's loss and gradient norm, then the held-out loss before and after."""
    job = job_of(recipe)
    model = AutoModelForCausalLM.from_pretrained(job.source.weights)
    groups = [
        {"params": [weight], "weight_decay": 0.0 if any(word in name for word in undecayed) else 0.1}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-3)
    (held_out,) = job.validation.batches(5)
    before, numbers = model(**held_out, use_cache=False).loss.item(), []
    whole = {key: x.split(rows) for key, x in next(job.training.batches(sum(rows))).items()}
    for step, lr in enumerate([0.005, 0.01, 0.01]):
        batch = {key: parts[step] for key, parts in whole.items()}
        out = model(**batch, use_cache=False)
        loss = (
            out.loss + z_loss * out.logits[:, :-1].logsumexp(-1)[batch["labels"][:, 1:] >= 0].square().mean()
        )
        loss.backward()
        numbers += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    return [*numbers, before, model(**held_out, use_cache=False).loss.item()]


def numbers_of(summary):
    steps = [step[name] for step in summary["training"] for name in ("loss", "grad_norm")]
    return steps + [step["loss"] for step in summary["validation"]]
