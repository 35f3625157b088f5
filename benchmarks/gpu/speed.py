"""Steps and kernels, timed on one device. With `small`, sizes suit a CPU and the figures mean nothing."""

import gc
import statistics
import time

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from benchmarks.attention import fake_group
from torch_5d.planner.cluster import presets

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_LLAMAS = {
    "1b": (16, 2048, 8192, 32, 128256),
    "70b": (80, 8192, 28672, 64, 128256),
    "small": (4, 64, 128, 8, 256),
}
_ALONE = {
    "pp": 1,
    "cp": 1,
    "tp": 1,
    "ep": 1,
    "zero": 3,
    "schedule": "1f1b",
    "micro_batch": 1,
    "recompute": "none",
}


def _config(name):
    sizes = dict(zip(_KEYS, _LLAMAS[name], strict=True))
    return sizes | {"model_type": "llama", "num_key_value_heads": 8, "tie_word_embeddings": name == "1b"}


def _built(config, device):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False))


def _preset(device):
    name = torch.cuda.get_device_name().lower() if device == "cuda" else ""
    return next((preset for preset in presets() if preset in name), "h100")


def _timed(step, device):
    began = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def _kernels(step, device):
    """The milliseconds of the eight that take longest."""
    with torch.profiler.profile() as profile:
        _timed(step, device)
    events = [e for e in profile.key_averages() if e.device_type.name == device.upper()]
    times = {e.key[:80]: e.self_device_time_total or e.self_cpu_time_total for e in events}
    return {key: round(times[key] / 1000, 2) for key in sorted(times, key=times.get)[:-9:-1]}


def _measured(make, device, estimate, repeats):
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step = make()
    seconds = [_timed(step, device) for _ in range(2 + repeats)][2:]
    middle = statistics.median(seconds)
    return {
        "seconds": [min(seconds), middle, max(seconds)],
        "mfu": estimate.mfu * estimate.step_seconds / middle,
        "memory_gib": torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None,
        "kernels_ms": _kernels(step, device),
    }


def _ours(config, device, mesh, plan, ids):
    model = t5.parallelize(_built(config, "meta").train(), t5.init_mesh(**mesh, device=device), plan)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model.forward_backward({"input_ids": ids})
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _fsdp(config, device, ids, compiled):
    model, mesh, ids = _built(config, device), t5.init_mesh(device=device)["dp"], ids.to(device)
    for block in model.model.layers if compiled else ():
        block.compile()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _estimate(config, device, gpus, ids, **pins):
    job = {
        "gpus": gpus,
        "gpu": _preset(device),
        "seq_len": ids.size(1),
        "global_batch": len(ids) * pins["dp"],
    }
    return t5.planner.plan(config, **job, **_ALONE | pins, chunks=1).layouts[0]


def _planned(estimate):
    return {"seconds": estimate.step_seconds, "mfu": estimate.mfu, "memory_gib": estimate.memory_gib}


def llama(device, small, compiled):
    """1B weights and one row of 8,192 tokens, in bf16."""
    config = _config("small" if small else "1b")
    ids = torch.randint(config["vocab_size"], (1, 32 if small else 8192))
    estimate, plan = (
        _estimate(config, device, 1, ids, dp=1),
        t5.Plan(param_dtype=torch.bfloat16, compile=compiled),
    )
    return {
        "ours": _measured(lambda: _ours(config, device, {}, plan, ids), device, estimate, 5),
        "transformers with FSDP2": _measured(
            lambda: _fsdp(config, device, ids, compiled), device, estimate, 5
        ),
        "planner": _planned(estimate),
    }


def large_layout(device, small):
    """The first of 512 ranks of Llama 3 70B. No message leaves it, so its time has no waits."""
    config = _config("small" if small else "70b")
    ids = torch.randint(config["vocab_size"], (8, 32 if small else 8192))
    estimate = _estimate(config, device, 512, ids, dp=16, tp=8, pp=4, zero=1)
    with fake_group(512, 0):
        found = _measured(
            lambda: _ours(config, device, estimate.mesh, estimate.plan, ids), device, estimate, 1
        )
    return {"ours": found, "planner": _planned(estimate)}


def ring(device, small):
    """One of 8 ranks' blocks, forward and backward, against an eighth of one fused call on all tokens."""
    ranks, length = 8, 256 if small else 65536

    def stepper(tokens, attend):
        shapes = [(1, tokens, heads, 128) for heads in (32, 8, 8, 32)]
        *inputs, grad = (torch.randn(x, device=device, dtype=torch.bfloat16).transpose(1, 2) for x in shapes)
        inputs = [x.requires_grad_() for x in inputs]
        return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)

    with fake_group(ranks, 0) as group:
        ours = stepper(length // ranks, lambda *x: t5.ring_attention(*x, group=group))
        whole = stepper(
            length, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)
        )
        shares = [_timed(whole, device) / ranks / _timed(ours, device) for _ in range(6)][1:]
    return {"share_of_one_call": [min(shares), statistics.median(shares), max(shares)]}
