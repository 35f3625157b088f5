"""Each dimension's messages on NCCL, large enough for a missing wait between streams to show."""

from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

import torch_5d as t5
from benchmarks.gpu import attention, models
from benchmarks.gpu.compare import worst_error
from benchmarks.gpu.models import ALL_EXPERTS, BF16
from torch_5d.context import lending
from torch_5d.core.comm import collectives
from torch_5d.runtime.lending import TRANSFER_PAIRS

_DEEP = {"rows": 8, "microbatches": 4, "changes": {"layers": 4}}
_NARROW = {False: {}, True: {"hidden_size": 16, "intermediate_size": 16}}  # by `small`, so that pairs count
_OFFLOADED = {"offload_activations": True, "offload_weights": True} | _DEEP | BF16
_STEPS = {
    2: {
        "ZeRO-3": {"zero": 3, "microbatches": 2} | BF16,
        "tp, overlapped": {"mesh": {"tp": 2}} | BF16,
        "cp, ring": {"mesh": {"cp": 2}} | BF16,
        "pp, sends": {"mesh": {"pp": 2}, "schedule": "zb-v"} | _DEEP | BF16,
        "ep, dispatch of uneven loads": {"family": "mixtral", "ep": 2},
        "ep, bf16": {"ep": 2, "microbatches": 2} | ALL_EXPERTS,
        "cp, latents": {"family": "deepseek_v3", "mesh": {"cp": 2}} | BF16,
        "replicas, padded": {"zero": 0, "kind": "padded"} | BF16,
        "tp, offloaded": {"mesh": {"tp": 2}, "schedule": "auto"} | _OFFLOADED,
        "ZeRO-3, offloaded": {"zero": 3} | _OFFLOADED,
        "pp, tied and offloaded": {"family": "qwen3", "mesh": {"pp": 2}} | _OFFLOADED,
        "tp, compiled": {"mesh": {"tp": 2}, "compile": True} | BF16,
    },
    4: {
        "DualPipe, overlapped with dispatch": {"family": "mixtral", "mesh": {"pp": 2}, "ep": 2}
        | {"schedule": "dualpipe"}
        | _DEEP,
        "tp and cp, recomputed": {"mesh": {"tp": 2, "cp": 2}, "recompute": "selective"} | BF16,
        "hybrid sharding": {"mesh": {"dp_replicate": 2}} | BF16,
        "four stages": {"mesh": {"pp": 4}} | _DEEP | BF16,
        "ep over two nodes": {"family": "mixtral", "ep": 4, "ranks_per_node": 2},
        "cp and ep, compiled": {"mesh": {"cp": 2}, "ep": 2, "compile": True} | ALL_EXPERTS,
    },
}


def messages(options):
    """All ranks know what each holds."""
    group, device = dist.group.WORLD, options.device
    rank, size, width = group.rank(), group.size(), 4 if options.small else 2**18
    every = (
        torch.randint(99, (size, size, width), generator=torch.Generator().manual_seed(0)).float().to(device)
    )
    own, total = every[rank], every.sum(0)
    moved, pending = collectives.all_to_all(own, [1] * size, [1] * size, group)
    pending.wait()
    passed = torch.empty_like(own)
    collectives.exchange([((rank + 1) % size, own)], [((rank - 1) % size, passed)], group).wait()
    pairs = {
        "all-to-all": (moved, every[:, rank]),
        "send and receive": (passed, every[rank - 1]),
        "all-gather": (collectives.all_gather(own[None], 0, group), every),
        "all-reduce": (collectives.all_reduce(own, group), total),
        "reduce-scatter": (collectives.reduce_scatter(own, 0, group)[0], total[rank]),
        "scatter": (collectives.start_scatter_to_others(own.clone(), group)(own[rank].clone()), total[rank]),
    }
    return worst_error(pairs, 0)


def ring_memory(options):
    """The allocator must reuse the ring's buffers, however far the host runs ahead."""
    shape, layers = ((1, 16, 2, 8), 2) if options.small else ((1, 4096, 8, 128), 50)
    inputs = [torch.randn(shape, device=options.device).bfloat16().transpose(1, 2) for _ in range(3)]
    inputs, reserved = [x.requires_grad_() for x in inputs], []
    if options.device == "cuda":
        torch.cuda.empty_cache()
    for count in (3, layers):
        for _ in range(count):
            out = t5.ring_attention(*inputs, group=dist.group.WORLD)
            torch.autograd.grad(out, inputs, out.detach())
        reserved.append(torch.cuda.memory_reserved() >> 20)
    if reserved[1] > 1.1 * reserved[0]:
        raise AssertionError(f"Reserved memory grew from {reserved[0]} to {reserved[1]} MiB.")
    return {"reserved_mib": reserved}


def lent_heads(options, **settings):
    """Moving heads counts as free, so that rows as short as these are worth it."""
    with (
        mock.patch.dict(TRANSFER_PAIRS, {options.device: 0}),
        mock.patch.object(lending, "backward", wraps=lending.backward) as ran,
    ):
        changes = {"num_attention_heads": 8, "num_key_value_heads": 4}
        error = models.step(
            options, kind="uneven", changes=changes | _NARROW[options.small], **settings, **BF16
        )
    if not ran.called:
        raise AssertionError("No heads were lent.")
    return error


def checks(options):
    size, length = dist.get_world_size(), 32 if options.small else 2048
    steps = {name: x for name, x in _STEPS[size].items() if not (options.small and "compile" in x)}
    found = {"collectives": partial(messages, options)}
    found |= {name: partial(models.step, options, **x) for name, x in steps.items() if "compile" not in x}
    for transport in ("ring", "all-gather", "ulysses"):
        for mask in ("causal", "many documents", "short window", "sinks", "answers to prompts"):
            found[f"attention by {transport}, {mask}"] = partial(
                attention.compare, options.device, length, mask, transport=transport
            )
    found["heads lent between data ranks"] = partial(lent_heads, options, mesh={"cp": size // 2})
    found["the ring's memory"] = partial(ring_memory, options)
    found["attention by ring, capped"] = partial(
        attention.compare, options.device, length, "cap, documents and a window"
    )
    return found | {name: partial(models.step, options, **x) for name, x in steps.items() if "compile" in x}
