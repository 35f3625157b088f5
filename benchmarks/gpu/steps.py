"""Whole steps on one rank, uncompiled: raw gradients against the plain model's in fp32."""

from functools import partial

import torch

import torch_5d as t5
from benchmarks.gpu import models
from benchmarks.gpu.compare import ALLOWED, worst_error
from benchmarks.gpu.models import ALL_EXPERTS, BF16

_STEPS = {
    "llama, packed, bf16": {"microbatches": 2} | BF16,
    "llama, packed, fp32": {},
    "llama, padded, bf16": {"kind": "padded"} | BF16,
    "llama, plain, bf16": {"kind": "plain"} | BF16,
    "split backward": {"schedule": "zb-h1", "microbatches": 2} | BF16,
    "selective recomputation": {"recompute": "selective", "kind": "plain"} | BF16,
    "full recomputation": {"recompute": "full"} | BF16,
    "experts, fp32": {"family": "mixtral"},
    "experts, split, bf16": {"schedule": "zb-h1", "microbatches": 2} | ALL_EXPERTS,
    **{family: {"family": family} | BF16 for family in ("qwen3", "mistral", "deepseek_v3", "phi3", "gemma2")},
    "gpt2": {"family": "gpt2", "kind": "padded"} | BF16,
    "fp8": {"fp8": True} | BF16,
}


def _trained(options, make, watch=False):
    plan, watch = t5.Plan(microbatches=2, skip_nonfinite=False, **BF16), watch and options.device == "cuda"
    model = t5.parallelize(models.build("llama", options), t5.init_mesh(device=options.device), plan)
    optimizer = make(model.parameters())
    try:
        for step in range(3):
            if watch and step:  # The first step allocates, which waits.
                torch.cuda.set_sync_debug_mode("error")
            model.forward_backward(models.batch("packed", options, step))
            model.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        if watch:
            torch.cuda.set_sync_debug_mode("default")
    return t5.full_state_dict(model)


def never_waits(options):
    weights = _trained(options, partial(torch.optim.AdamW, fused=True), watch=True)
    if not all(x.isfinite().all() for x in weights.values()):
        raise AssertionError("A weight is not finite.")
    return True


def offloaded(options):
    """On given gradients, since attention's backward pass is not deterministic, and Adam magnifies that."""
    found = []
    for make in (t5.OffloadedAdamW, torch.optim.AdamW):
        model = t5.parallelize(models.build("llama", options), t5.init_mesh(device=options.device))
        optimizer = make(model.parameters(), lr=1e-2)
        for step in range(3):
            for x in model.parameters():
                x.grad = (x.detach() * 3 + step).sin() + 1.5
            optimizer.step()
        found.append(t5.full_state_dict(model))
    return worst_error({name: (x, found[1][name]) for name, x in found[0].items()}, ALLOWED[torch.float32])


def checks(options):
    found = {name: partial(models.step, options, **settings) for name, settings in _STEPS.items()}
    return found | {"no host sync": partial(never_waits, options), "offloading": partial(offloaded, options)}
