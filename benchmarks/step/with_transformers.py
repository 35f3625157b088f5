"""transformers' own distributed loading. It has ZeRO-3, tp and ep."""

import tempfile

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from benchmarks.step import loop
from benchmarks.step.cases import RANKS

_SIZES = {"zero3": ["fsdp_size"], "ep": ["fsdp_size", "ep_size"], "tp": ["tp_size"]}


def contenders(case):
    return {"transformers": loaded} if case.layout in _SIZES else {}


def loaded(case):
    sharded = case.layout != "tp"
    mixed = sharded and case.dtype != torch.float32
    layout = DistributedConfig(**dict.fromkeys(_SIZES[case.layout], RANKS), fsdp_mixed_precision=mixed)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        case.build().save_pretrained(folder[0])
        dist.barrier()
        dtype = torch.float32 if sharded else case.dtype
        model = AutoModelForCausalLM.from_pretrained(
            folder[0], dtype=dtype, distributed_config=layout
        ).train()
        dist.barrier()
    loop.compile_blocks(model.model.layers, case)
    return loop.stepper(case, loop.causal_loss(model, case), loop.optimizer_for(model.parameters()))
