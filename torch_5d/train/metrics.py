"""Model FLOPs, the hardware's peak, and memory."""

import re
import resource
import sys
import time
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig, PreTrainedModel

from torch_5d.config.hardware import Hardware, presets
from torch_5d.train.data import Batch

_WITHOUT_PAIRS = {"linear_attention", "mamba", "conv", "mlp", "moe"}  # Of transformers' `layer_types`.


class Peak(NamedTuple):
    flops: float  # Of all ranks together, in a second.
    source: str


def flops_per_token(model: PreTrainedModel) -> int:
    """Forward and backward: 6 for each weight that a token meets, or 4 if it is frozen."""
    config = model.config.get_text_config()
    lookups = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    lookups.discard(id(model.get_output_embeddings().weight))  # A tied head is a matmul all the same.
    active = 0
    decoder = model if config is model.config else model.get_decoder()  # Text meets no tower.
    met = {id(weight) for part in (decoder, model.get_output_embeddings()) for weight in part.parameters()}
    if further := getattr(model, "mtp", None):
        met |= set(map(id, further.parameters()))
        active += 6 * further.head_passes * model.get_output_embeddings().weight.numel()
    for name, weight in model.named_parameters():
        if id(weight) not in met:
            continue
        cost = 6 if weight.requires_grad else 4
        if ".experts." in name and weight.ndim == 3:
            active += cost * weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))
        elif id(weight) not in lookups:
            active += cost * weight.numel()
    return active


def attention_flops(config: PreTrainedConfig, batch: Batch) -> int:
    """Forward and backward, for the pairs of a token with itself and those before it that it may see."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
    both = getattr(config, "qk_head_dim", size) + getattr(config, "v_head_dim", size)
    packed = "position_ids" in batch
    positions = batch["position_ids"] if packed else batch["attention_mask"].nonzero()[:, 1]
    window, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    pairs = 0
    for kind, layers in Counter(kind for kind in kinds if kind not in _WITHOUT_PAIRS).items():
        keys = positions + 1
        if kind == "sliding_attention" and window:
            keys = keys.clamp(max=window)
        elif kind == "chunked_attention" and chunk:
            keys = positions % chunk + 1
        pairs += layers * int(keys.sum())
    return 6 * heads * both * pairs


def mean_over_ranks(device: torch.device, value: float) -> float:
    values = torch.tensor(value / dist.get_world_size(), device=device)
    dist.all_reduce(values)
    return values.item()


def listed_peak(device_name: str) -> float | None:
    words = set(re.split(r"[ -]", device_name.lower()))
    if words & {"pcie", "nvl"} and "a100" not in words:  # These have fewer or slower cores.
        return None
    return next((Hardware.load(name).peak_tflops * 1e12 for name in presets() if name in words), None)


def peak(device: torch.device, dtype: torch.dtype) -> Peak:
    """What MFU is a share of. Every rank calls this."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    listed = listed_peak(name) if dtype == torch.bfloat16 else None
    any_unlisted = _largest(device, listed is None)
    if listed and not any_unlisted:
        return Peak(listed * dist.get_world_size(), f"the published peak of {name}")
    return Peak(_measured_peak(device, dtype), "a matmul measured on all ranks at once")


def peak_memory_gib(device: torch.device) -> float:
    """The largest peak among the ranks: allocated on an accelerator, resident on a CPU."""
    if device.type != "cpu":
        used = torch.accelerator.max_memory_allocated(device)
    else:
        used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _largest(device, used) / 2**30


def _measured_peak(device: torch.device, dtype: torch.dtype, repeats: int = 8) -> float:
    """Ranks may share cores, so they are timed together."""
    n = 512 if device.type == "cpu" else 8192
    x = torch.full((n, n), 0.5, device=device, dtype=dtype)
    out = x @ x
    _largest(device, 0)  # A barrier, which also waits for the device.
    start = time.perf_counter()
    for _ in range(repeats):
        torch.mm(x, x, out=out)
    _largest(device, 0)
    return dist.get_world_size() * repeats * 2 * n**3 / (time.perf_counter() - start)


def _largest(device: torch.device, value: float) -> float:
    values = torch.tensor(float(value), device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()
