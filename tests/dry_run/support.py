import torch
from transformers import AutoConfig

from torch_5d.dry_run.step import DryRunJob
from torch_5d.plan import Plan
from torch_5d.recipe.architecture import empty_model

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def config_of(family="llama", **sizes):
    return AutoConfig.for_model(family, **SIZES | sizes)


def step_of(config, mesh, rows=2, length=128, **plan):
    plan = Plan(**{"param_dtype": torch.bfloat16} | plan)
    return DryRunJob(lambda: empty_model(config, "float32"), mesh, plan, rows, length)
