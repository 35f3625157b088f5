"""A 1B Llama on packed rows of 8,192 tokens in bf16, beside compiled transformers under FSDP2.

A step is four rows, one at a time, then clipping and fused AdamW on fp32 weights. Each step has other
documents, of 800 tokens on average. With `--small` the figures mean nothing.
"""

import math
from functools import partial

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_5d as t5
from benchmarks.gpu import timing
from benchmarks.gpu.models import document_positions
from torch_5d.planner import Hardware

MFU, SPEED_UP = 0.55, 1.2  # the aims


def batches(config, options):
    rows, length, steps = (2, 32, 3) if options.small else (4, 8192, 10)
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        ids = torch.randint(config["vocab_size"], (rows, length), generator=generator)
        positions = document_positions(rows, length, length / 10.24, generator)
        found.append(
            {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        )
    return found


def flops(config, positions):
    """Of the forward and backward passes. Attention counts the pairs needed: a token and those before it."""
    h, layers = config["hidden_size"], config["num_hidden_layers"]
    kv = h * config["num_key_value_heads"] // config["num_attention_heads"]
    weights = layers * h * (2 * h + 2 * kv + 3 * config["intermediate_size"]) + h * config["vocab_size"]
    return 6 * weights * positions.numel() + 12 * layers * h * int((positions + 1).sum())


def _transformers(config, options, attention):
    """Its blocks and its loss are compiled."""
    model, mesh = (
        timing.built(config, options.device, attn_implementation=attention),
        t5.init_mesh(device=options.device),
    )
    for block in model.model.layers:
        block.forward = torch.compile(block.forward)
    model.loss_function = torch.compile(model.loss_function)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(batch):
        total, counted = 0, int((batch["labels"][:, 1:] != -100).sum())
        batch = {key: x.to(options.device, non_blocking=True) for key, x in batch.items()}
        for row in range(len(batch["input_ids"])):
            loss = model(
                **{key: x[row : row + 1] for key, x in batch.items()}, num_items_in_batch=counted
            ).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def _measure(results, name, make, config, options):
    data = batches(config, options)
    torch.compiler.reset()
    found = timing.measured(make, data, options, profile=name.replace(", ", "-"))
    if not math.isfinite(found["loss"]):
        raise AssertionError(f"The loss is {found['loss']}.")
    work = sum(flops(config, batch["position_ids"]) for batch in data[2:]) / len(data[2:])
    peak = Hardware.load(timing.gpu(options)).peak_tflops * 1e12
    rates = {
        "mfu": work / found["mean_s"] / peak,
        "tokens_per_s": data[0]["input_ids"].numel() / found["mean_s"],
    }
    results[name] = rates | found
    return results[name]


def _aims(results, options):
    peers = [name for name in results if name.startswith("transformers")]
    if "ours, compiled" not in results or not peers:
        raise AssertionError(f"It needs ours and transformers', and has only {list(results)}.")
    peer = max(peers, key=lambda name: results[name]["tokens_per_s"])
    ours, theirs = results["ours, compiled"], results[peer]
    found = {
        "mfu": ours["mfu"],
        "peer": peer,
        "speed_up": ours["tokens_per_s"] / theirs["tokens_per_s"],
        "more_gib": ours["memory_gib"] - theirs["memory_gib"],
    }
    if timing.has_aims(options) and not (
        found["mfu"] >= MFU and found["speed_up"] >= SPEED_UP and found["more_gib"] <= 0
    ):
        raise AssertionError(f"{found} misses an MFU of {MFU}, {SPEED_UP}x or no more memory.")
    return found


def _planner(config, options):
    """It takes a row for one document."""
    layout = timing.planned(config, options, 1, *batches(config, options)[0]["input_ids"].shape, dp=1)
    return {"seconds": layout.step_seconds, "memory_gib": layout.memory_gib}


def checks(options):
    config, results = timing.llama("1b", options), {}
    plan = partial(t5.Plan, param_dtype=torch.bfloat16, microbatches=2 if options.small else 4)
    makers = {"ours, compiled": partial(timing.ours, config, options, {}, plan(compile=True))}
    for attention in ("flex_attention", "sdpa")[options.device == "cpu" :]:  # The first has no CPU backward.
        makers[f"transformers, {attention}"] = partial(_transformers, config, options, attention)
    eager = partial(timing.ours, config, options, {}, plan())
    found = {name: partial(_measure, results, name, make, config, options) for name, make in makers.items()}
    return found | {
        "the aims": partial(_aims, results, options),  # at once, since a crash would lose `results`
        "ours, eager": partial(_measure, results, "ours, eager", eager, config, options),
        "the planner": partial(_planner, config, options),
    }
