"""The paths that only a GPU takes, against plain torch on the same device. Each returns its largest error."""

import copy
import importlib.util
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from torch_5d.core import collectives

FP32, BF16, FP8 = 1e-4, 4e-2, 0.2  # of a tensor's norm


def _error(pairs, allowed):
    worst = max(
        float((a.cpu().double() - b.cpu().double()).norm() / b.double().norm().cpu())
        for a, b in pairs
        if b.any()
    )
    if not worst <= allowed:
        raise AssertionError(f"The error is {worst:.3g}, and {allowed:g} is allowed.")
    return worst


def attention(device, length, dtype, window=None, packed=False):
    """A window and documents each cut it into tiles, whose results are merged."""
    q, k, v, grad = (
        torch.randn(2, length, n, 64, device=device).to(dtype).transpose(1, 2) for n in (4, 2, 2, 4)
    )
    places = torch.arange(length, device=device)
    ids = places * 3 // (length + 1) * packed
    seen = (
        (places[:, None] >= places) & (places[:, None] - places < (window or length)) & (ids[:, None] == ids)
    )
    ours, wide = (
        [x.detach().to(kind).requires_grad_() for x in (q, k, v)] for kind in (dtype, torch.float64)
    )
    documents = ids.cpu().expand(2, -1) if packed else None
    out = t5.ring_attention(*ours, group=dist.group.WORLD, window=window, documents=documents)
    keys, values = (x.repeat_interleave(2, 1) for x in wide[1:])
    expected = (wide[0] @ keys.mT / 8).masked_fill(~seen, -math.inf).softmax(-1) @ values
    grads = torch.autograd.grad(out, ours, grad), torch.autograd.grad(expected, wide, grad.double())
    return _error(
        [(out.detach(), expected.detach()), *zip(*grads, strict=True)],
        FP32 if dtype == torch.float32 else BF16,
    )


def _model(device, family="llama"):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 8192}
    # With every expert chosen, rounding cannot change a token's route.
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 4} if family == "mixtral" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, **sizes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)


def _batch():
    return {"input_ids": torch.randint(8192, (4, 96), generator=torch.Generator().manual_seed(0))}


def gradients(device, family, **plan):
    """Its 380 tokens make three chunks of the fused loss."""
    plain, batch = _model(device, family), _batch()
    model = t5.parallelize(copy.deepcopy(plain), t5.init_mesh(device=device), t5.Plan(**plan))
    loss, ids = model.forward_backward(batch), batch["input_ids"].to(device)
    expected = F.cross_entropy(plain(ids, use_cache=False).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    expected.backward()
    grads = t5.full_state_dict(model, grads=True)
    pairs = [(loss, expected.detach()), *((grads[name], x.grad) for name, x in plain.named_parameters())]
    return _error(pairs, FP8 if plan.get("fp8") else BF16 if "param_dtype" in plan else FP32)


def backend(device):
    """In a world of one each collective returns what it was given."""
    x, group = torch.randn(4, 8, device=device), dist.group.WORLD
    moved, pending = collectives.all_to_all(x, [4], [4], group)
    pending.wait()
    dist.all_reduce(summed := x.clone())
    others = collectives.start_scatter_to_others(torch.ones(1, 4, 8, device=device), group)
    results = [
        collectives.all_gather(x, 0, group),
        collectives.reduce_scatter(x, 0, group),
        others(x.clone()),
    ]
    return _error([(y, x) for y in (moved, summed, *results)], 0)


def _trained(device, make, watch=False):
    plan = t5.Plan(param_dtype=torch.bfloat16, microbatches=2, skip_nonfinite=False)
    model = t5.parallelize(_model(device), t5.init_mesh(device=device), plan)
    optimizer = make(model.parameters())
    try:
        for step in range(3):
            if watch and step and device == "cuda":  # The first step allocates, which waits.
                torch.cuda.set_sync_debug_mode("error")
            model.forward_backward(_batch())
            model.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    return t5.full_state_dict(model)


def offloaded(device):
    """The run that it is compared with must also never wait for the device."""
    expected = _trained(device, lambda weights: torch.optim.AdamW(weights, fused=True), watch=True)
    return _error([(x, expected[name]) for name, x in _trained(device, t5.OffloadedAdamW).items()], FP32)


def checks(device, small):
    """Each check's name, function and arguments."""
    length, mixed = 320 if small else 4096, {"param_dtype": torch.bfloat16}
    found = {"collectives in a world of one": (backend, {})}
    for dtype in (torch.bfloat16, torch.float32):
        for name, mask in {
            "causal": {},
            "window": {"window": length // 2},
            "documents": {"packed": True},
        }.items():
            found[f"attention, {name}, {dtype}"] = attention, {"length": length, "dtype": dtype, **mask}
    plans = {
        "fused loss": {},
        "fused loss, bf16": mixed,
        "split backward": {"schedule": "zb-h1", "microbatches": 2},
        "selective recomputation": {"recompute": "selective"},
        "grouped experts": {"family": "mixtral"},
        "grouped experts, split, bf16": {"family": "mixtral", "schedule": "zb-h1", **mixed},
    }
    plans |= {} if small else {"compiled": {"compile": True, **mixed}}
    if importlib.util.find_spec("torchao"):
        plans["fp8"] = {"fp8": True, "compile": not small, **mixed}
    found |= {name: (gradients, {"family": "llama", **plan}) for name, plan in plans.items()}
    return found | {"no host sync, and offloaded AdamW": (offloaded, {})}
