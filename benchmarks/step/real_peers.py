"""The peers on real batches: transformers' Llama under upstream's DDP, FSDP2 and pipelines.

All make logits only for tokens that count. Those that pack attend one document at a time, which on a CPU is
what variable-length flash attention is on a GPU: no hidden pair between documents is computed.
"""

from functools import lru_cache, partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface

from benchmarks.real_batches import IGNORED
from benchmarks.step import by_hand, loop
from benchmarks.step.cases import RANKS


def contenders(case):
    """For each way of treating the batch, the peers that take it."""
    if case.layout == "pp":
        return {"packs": {"1F1B": partial(pipeline, count=2), "ZB-V": partial(pipeline, count=4)}}
    if case.layout == "cp":
        return {"packs": {"all-gather, FSDP2": context}}
    ways = {"packs": True} if "position_ids" in case.sample else {"takes the rows": False}
    if "attention_mask" in case.sample:
        ways = {"pads": False, "packs": True}
    engines = {"DDP, ZeroRedundancy": _ddp, "FSDP2": _fsdp}
    return {
        way: {name: partial(data_parallel, engine=engine, packs=packs) for name, engine in engines.items()}
        for way, packs in ways.items()
    }


def _lengths(positions):
    starts = (positions.flatten() == 0).nonzero().flatten()
    return starts.diff(append=torch.tensor([positions.numel()])).tolist()


def _by_document(module, q, k, v, _, scaling=None, position_ids=None, **__):
    parts = (x.split(_lengths(position_ids), 2) for x in (q, k, v))
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=scaling, enable_gqa=True)
    return torch.cat([attend(*x).transpose(1, 2) for x in zip(*parts, strict=True)], 1), None


def _built(case, attention=None):
    model = case.build()
    if attention:
        AttentionInterface.register("peer", attention)
        model.config._attn_implementation = "peer"
    return model


class _Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.head = model.model, model.lm_head

    def forward(self, ids, positions, targets, layout=None):
        _mask.cache_clear()
        hidden = self.model(ids, position_ids=positions, layout=layout).last_hidden_state
        counts = targets != IGNORED
        return F.cross_entropy(self.head(hidden[counts]), targets[counts], reduction="sum")


def _ddp(model):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
    settings = {"parameters_as_bucket_view": True, **loop.ADAMW}
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)


def _fsdp(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model, loop.adamw(model.parameters())


def _stepper(case, model, optimizer, prepare):
    """`prepare` makes the model's inputs of a batch. It is not timed, as a data loader's work is not."""
    prepared = iter([(prepare(batch), counted) for batch, counted in case.batches()])

    def step():
        inputs, counted = next(prepared)
        loss = model(*inputs) / counted
        (loss * RANKS).backward()  # DDP and FSDP2 average.
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def data_parallel(case, engine, packs):
    """Padding on the right needs no mask, so the peer that pads keeps the plain causal kernel."""

    def prepare(batch):
        ids = batch["input_ids"]
        positions = batch.get("position_ids", torch.arange(ids.size(1)).expand_as(ids))
        inputs = [ids, positions, loop.targets_of(batch["labels"])]
        if packs and "attention_mask" in batch:
            return [x[batch["attention_mask"].bool()][None] for x in inputs]
        return inputs

    return _stepper(case, *engine(_Loss(_built(case, _by_document if packs else None))), prepare)


class _Zigzags:
    """As Megatron shares a packed row out: each document in a zig-zag of its own."""

    def __init__(self, positions):
        length, rank = positions.numel(), dist.get_rank()
        cut = [
            (int(x[0]), x.tensor_split(2 * RANKS)) for x in torch.arange(length).split(_lengths(positions))
        ]
        held = [[(start, x[i]) for start, x in cut for i in (r, -1 - r) if len(x[i])] for r in range(RANKS)]
        places = [torch.cat([chunk for _, chunk in chunks]) for chunks in held]
        self.most, self.own = max(map(len, places)), places[rank]
        self.natural = torch.cat([F.pad(x, (0, self.most - len(x)), value=length) for x in places]).argsort()
        self.chunks = [(len(chunk), slice(start, int(chunk[-1]) + 1)) for start, chunk in held[rank]]


def _causal(q, k, v, scale):
    """The queries are the last of the keys. On a CPU that takes a mask, and up to 1/4 more pairs."""
    queries, keys = q.size(2), k.size(2)
    if queries == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return F.scaled_dot_product_attention(q, k, v, _mask(queries, keys), scale=scale, enable_gqa=True)


@lru_cache(maxsize=256)  # so that layers share them
def _mask(queries, keys):
    return torch.full((queries, keys), -torch.inf).triu_(keys - queries + 1)


def _gathered(module, q, k, v, _, scaling=None, layout=None, **__):
    both = F.pad(torch.stack([k, v]), (0, 0, 0, layout.most - len(layout.own))).movedim(3, 0).contiguous()
    k, v = funcol.all_gather_single(both, 0, dist.group.WORLD)[layout.natural].movedim(0, 3)
    counts, keys = zip(*layout.chunks, strict=True)
    pairs = zip(q.split(counts, 2), keys, strict=True)
    return torch.cat(
        [_causal(x, k[:, :, at], v[:, :, at], scaling).transpose(1, 2) for x, at in pairs], 1
    ), None


def context(case):
    def prepare(batch):
        layout = _Zigzags(batch["position_ids"])
        inputs = batch["input_ids"], batch["position_ids"], loop.targets_of(batch["labels"])
        return [*(x[:, layout.own] for x in inputs), layout]

    return _stepper(case, *_fsdp(_Loss(_built(case, _gathered))), prepare)


class _Stage(by_hand.Stage):
    def forward(self, x, positions):
        x = self.embedding(x)
        tables = self.rotary(x, positions)
        for layer in self.layers:
            x = layer(x, position_embeddings=tables, position_ids=positions)
        return self.head(x)


def pipeline(case, count):
    """A packed row is a microbatch. 1F1B for two stages, and ZB-V for four."""
    model, rank, batches = _built(case, _by_document), dist.get_rank(), list(case.batches())
    indices = [rank] if count == 2 else [rank, count - 1 - rank]
    modules = nn.ModuleList(_Stage(model, i, [len(model.model.layers) // count] * count) for i in indices)
    device = torch.device("cpu")
    stages = [pipelining.PipelineStage(m, i, count, device) for m, i in zip(modules, indices, strict=True)]

    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / batches[0][1]

    kind = pipelining.Schedule1F1B if count == 2 else pipelining.ScheduleZBVZeroBubble
    schedule = kind(stages[0] if count == 2 else stages, case.microbatches, loss, scale_grads=False)
    optimizer = loop.adamw(modules.parameters())

    def step():
        batch, losses = batches[0][0], []
        ends = {"target": loop.targets_of(batch["labels"]), "losses": losses} if count - 1 in indices else {}
        first = [batch["input_ids"]] * (0 in indices)
        schedule.step(*first, positions=batch["position_ids"], return_outputs=False, **ends)
        optimizer.step()
        optimizer.zero_grad()
        del batches[0]
        return sum(float(x.detach()) for x in losses)

    return step
