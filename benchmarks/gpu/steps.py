"""Whole steps on one rank, uncompiled: raw gradients against the plain model's in fp32."""

import copy
from functools import partial

import torch

import torch_5d as t5
from benchmarks.gpu import models
from benchmarks.gpu.compare import ALLOWED, worst_error
from benchmarks.gpu.models import ALL_EXPERTS, BF16
from torch_5d.expert.layer import StackedExperts

_STEPS = {
    "llama, packed, bf16": {"microbatches": 2} | BF16,
    "llama, packed, fp32": {},
    "llama, padded, bf16": {"kind": "padded"} | BF16,
    "llama, shared prompts, bf16": {"kind": "answers"} | BF16,
    "llama, plain, bf16": {"kind": "plain"} | BF16,
    "split backward": {"schedule": "zb-v", "microbatches": 2} | BF16,
    "selective recomputation": {"recompute": "selective", "kind": "plain"} | BF16,
    "full recomputation": {"recompute": "full"} | BF16,
    "experts, fp32": {"family": "mixtral"},
    "experts, split, bf16": {"schedule": "zb-v", "microbatches": 2} | ALL_EXPERTS,
    **{family: {"family": family} | BF16 for family in ("qwen3", "mistral", "deepseek_v3", "phi3", "gemma2")},
    "gpt2": {"family": "gpt2", "kind": "padded"} | BF16,
    "fp8": {"fp8": True} | BF16,
    "experts in eight bits, split": {"fp8": True, "schedule": "zb-v", "microbatches": 2} | ALL_EXPERTS,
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


def uneven_experts(options):
    """One layer in bf16 on given routes. Four experts get no token, the last among them, and one gets one."""
    plain = models.build("mixtral", options, layers=1).model.layers[0].mlp.experts
    ours, device = copy.deepcopy(plain).bfloat16(), torch.device(options.device)
    layer, tokens = StackedExperts(ours, None, device, 1), 13 if options.small else 1001
    index = torch.tensor([[5, 1]] + [[1, 2], [6, 2]] * (tokens // 2), device=device)
    x, dy = torch.randn(2, tokens, plain.hidden_dim, device=device)
    weights = torch.rand(tokens, 2, device=device)
    for weight in ours.parameters():  # The allocator hands these blocks out again, for the gradients.
        torch.full_like(weight, torch.nan)
    found = []
    for module, forward, dtype in ((ours, layer.forward, torch.bfloat16), (plain, plain, torch.float32)):
        inputs = x.to(dtype).detach().requires_grad_(), weights.detach().requires_grad_()
        y = forward(inputs[0], index, inputs[1])
        found.append([y.detach(), *torch.autograd.grad(y, [*inputs, *module.parameters()], dy.to(dtype))])
    names = "result", "tokens", "weights", "gate_up_proj", "down_proj"
    return worst_error(dict(zip(names, zip(*found, strict=True), strict=True)), ALLOWED[torch.bfloat16])


def checks(options):
    found = {name: partial(models.step, options, **settings) for name, settings in _STEPS.items()}
    found["experts, uneven, bf16"] = partial(uneven_experts, options)
    return found | {"no host sync": partial(never_waits, options), "offloading": partial(offloaded, options)}
