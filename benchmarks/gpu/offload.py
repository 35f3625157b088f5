"""Offloading and tiles: raw gradients against the plain model's, a very long row, and the copies' cost."""

import math
from functools import partial
from unittest import mock

import torch

import torch_5d as t5
from benchmarks.gpu import models, timing
from benchmarks.gpu.models import ALL_EXPERTS, BF16
from torch_5d.core import host_link, tile_sizes, tiles

COST = 1.05  # the aim, as a step's time with offloading over that without
_STORE, _EACH = host_link.HostLink.store, tiles.TokenTiles.each
_DEEP = {"layers": 4}  # The last block's activations do not leave.
_SPLIT = {"schedule": "zb-v", "microbatches": 2}  # On one rank, zb-h1 has no W.
_OFFLOADED = {
    "activations, fp32": {},
    "activations, selective, bf16": {"recompute": "selective"} | BF16,
    "activations, split backward, bf16": _SPLIT | BF16,
    "weights, fp32": {"offload_weights": True, "microbatches": 2},
    "weights, full recomputation, bf16": {"offload_weights": True, "recompute": "full"} | BF16,
}
_TILED = {
    "tiles, fp32": {"recompute": "full"},
    "tiles, one document, bf16": {"recompute": "full", "kind": "plain"} | BF16,
    "tiles, experts, bf16": {"recompute": "full"} | ALL_EXPERTS,
    "tiles, compiled, bf16": {"recompute": "full", "compile": True} | BF16,
}


def _step(options, tiled, changes=None, **plan):
    """It fails too if nothing was offloaded, or tiled."""
    small = tile_sizes.TileSizes(0, 0, 2**12 if options.small else 2**19, 1) if tiled else tile_sizes.GPU
    with (
        mock.patch.multiple(tile_sizes, CPU=small, GPU=small),
        mock.patch.object(host_link, "PAGE", 2**20),
        mock.patch.object(host_link.HostLink, "store", autospec=True, side_effect=_STORE) as stores,
        mock.patch.object(tiles.TokenTiles, "each", autospec=True, side_effect=_EACH) as each,
    ):
        error = models.step(options, changes=_DEEP | (changes or {}), offload_activations=True, **plan)
    if not stores.called or each.called != tiled:
        raise AssertionError(f"It offloaded {stores.call_count} times, and tiled {each.call_count} times.")
    return error


def _measured(options, length, steps, **plan):
    config = timing.llama("1b", options) | {"max_position_embeddings": length}
    ids = torch.randint(config["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0))
    # One document of half a million tokens would take minutes a step.
    batch = {"input_ids": ids, "position_ids": torch.arange(length)[None] % (32 if options.small else 32768)}
    make = partial(timing.ours, config, options, {}, t5.Plan(recompute="full", **BF16, **plan))
    found = timing.measured(make, [batch] * steps, options)
    if not math.isfinite(found["loss"]):
        raise AssertionError(f"The loss is {found['loss']}.")
    return found


def long_row(options):
    """A 1B Llama at 524,288 tokens. After two steps its loss must still be near that of guessing."""
    found = _measured(options, 128 if options.small else 524288, 3, offload_activations=True)
    untrained = math.log(timing.llama("1b", options)["vocab_size"])
    if not found["loss"] < untrained + 1:
        raise AssertionError(f"The loss is {found['loss']}, and guessing gives {untrained}.")
    return found


def cost(options):
    """The same model at 32,768 tokens."""
    length, steps = (32, 3) if options.small else (32768, 8)
    without, within = (_measured(options, length, steps, offload_activations=x) for x in (False, True))
    found = {
        "time_ratio": within["seconds"][1] / without["seconds"][1],
        "saved_gib": without["memory_gib"] - within["memory_gib"],
    }
    if timing.has_aims(options) and not (found["time_ratio"] <= COST and found["saved_gib"] > 0):
        raise AssertionError(f"{found} misses {COST} times the step's time, with less memory.")
    return found


def checks(options):
    found = {name: partial(_step, options, False, **plan) for name, plan in _OFFLOADED.items()}
    found |= {name: partial(_step, options, True, **plan) for name, plan in _TILED.items()}
    return found | {"the cost at 32k": partial(cost, options), "524,288 tokens": partial(long_row, options)}
