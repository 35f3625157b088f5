"""Each layout composed by hand from upstream's parts, as a careful user would."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface

from benchmarks.step import loop
from benchmarks.step.cases import RANKS


def contenders(case):
    if case.layout == "tp":  # Upstream has no style for transformers' stacked experts.
        both = {"TP with SP": tensor, "TP": partial(tensor, sequence_parallel=False)}
        return {} if case.model == "moe" else both
    return {
        "zero1": {"FSDP2": fsdp, "DDP, ZeroRedundancy": ddp},
        "zero2": {"FSDP2": fsdp},
        "zero3": {"FSDP2": fsdp},
        "cp": {"all-gather, FSDP2": all_gather_context},
        "ep": {},
        "pp": {"1F1B": partial(pipeline, count=2), "ZB-V": partial(pipeline, count=4)},
    }[case.layout]


def _built(case):
    model = case.build()
    loop.compile_blocks(model.model.layers, case)
    return model


def ddp(case):
    model = DistributedDataParallel(_built(case), gradient_as_bucket_view=True, forward_sync_buffers=False)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **loop.ADAMW
    )
    loss_of = torch.autocast("cpu", case.dtype, enabled=case.dtype != torch.float32)(
        loop.causal_loss(model, case)
    )
    return loop.stepper(
        case, loss_of, optimizer, lambda last: contextlib.nullcontext() if last else model.no_sync()
    )


def _sharded(model, case):
    options = {"mesh": init_device_mesh("cpu", (RANKS,)), "mp_policy": loop.policy(case)}
    embedding = [] if model.config.tie_word_embeddings else [model.model.embed_tokens]
    for layer in (*embedding, *model.model.layers):
        fully_shard(layer, reshard_after_forward=case.zero == 3, **options)
    # The root keeps the norm and the head, which backward needs at once.
    return fully_shard(model, reshard_after_forward=False, **options)


def fsdp(case):
    model = _sharded(_built(case), case)
    return loop.stepper(
        case, loop.causal_loss(model, case), loop.adamw(model.parameters()), loop.fsdp_stage(model, case)
    )


def tensor(case, sequence_parallel=True):
    model, stream = loop.cast(_built(case), case), Shard(1) if sequence_parallel else Replicate()
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "lm_head": ColwiseParallel(input_layouts=stream, use_local_output=False),
    }
    columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
    # Gathering at each module's door makes one collective of its projections' three or two.
    plan["model.layers.*.mlp"] = PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate())
    if model.config.num_key_value_heads % RANKS == 0:
        columns, rows = [*columns, *(f"self_attn.{x}_proj" for x in "qkv")], [*rows, "self_attn.o_proj"]
        plan["model.layers.*.self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": stream},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
    elif sequence_parallel:
        raise NotImplementedError("Upstream cannot cut these heads, so attention needs the whole sequence.")
    plan |= {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel(output_layouts=stream) for name in rows}
    if sequence_parallel:
        for name in ("layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm"):
            plan[f"model.{name}"] = SequenceParallel(use_local_output=True)
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    loop.await_output(model.model.embed_tokens, case)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    positions, loss = torch.arange(case.length)[None], loop.loss_function(case)

    def loss_of(ids):
        return loss(model(ids, position_ids=positions).logits, loop.targets_of(ids))

    return loop.stepper(case, loss_of, loop.optimizer_for(model.parameters()), lambda _: loss_parallel())


def all_gather_context(case):
    """As Llama 3 has it: each rank holds two zig-zag chunks of the queries, and gathers all keys."""
    chunks = torch.arange(case.length).chunk(2 * RANKS)
    held = [torch.cat([chunks[r], chunks[-1 - r]]) for r in range(RANKS)]
    natural, own = torch.cat(held).argsort(), held[dist.get_rank()]
    visible = [places[:, None] >= torch.arange(int(places[-1]) + 1) for places in own.chunk(2)]
    masks = [torch.zeros(x.shape, dtype=case.dtype).masked_fill_(~x, -torch.inf) for x in visible]

    @torch.compiler.disable
    def attention(module, q, k, v, _, scaling=None, **__):
        both = funcol.all_gather_single(torch.stack([k, v]).movedim(3, 0).contiguous(), 0, dist.group.WORLD)
        k, v = both[natural].movedim(0, 3)
        outputs = []
        for queries, mask in zip(q.chunk(2, 2), masks, strict=True):
            keys, values, square = (
                k[:, :, : mask.size(1)],
                v[:, :, : mask.size(1)],
                mask.size(0) == mask.size(1),
            )
            options = {"is_causal": True} if square else {"attn_mask": mask}
            outputs.append(
                F.scaled_dot_product_attention(
                    queries, keys, values, scale=scaling, enable_gqa=True, **options
                )
            )
        return torch.cat(outputs, 2).transpose(1, 2), None

    AttentionInterface.register("all_gather", attention)
    model = _built(case)
    model.config._attn_implementation = "all_gather"
    model = _sharded(model, case)
    summed = loop.loss_function(case, lambda x, y: F.cross_entropy(x.float(), y, reduction="sum"))

    def loss_of(ids):
        logits, targets = model(ids[:, own], position_ids=own[None]).logits, loop.targets_of(ids)
        total = summed(logits.flatten(0, 1), targets[:, own].flatten())
        return total * RANKS / int((targets != -100).sum())  # FSDP2 averages.

    return loop.stepper(case, loss_of, loop.adamw(model.parameters()))


class Stage(nn.Module):
    def __init__(self, model, index, layers):
        super().__init__()
        inner, start = model.model, sum(layers[:index])
        self.embedding = inner.embed_tokens if index == 0 else nn.Identity()
        self.rotary, self.layers = inner.rotary_emb, inner.layers[start : start + layers[index]]
        self.head = nn.Sequential(inner.norm, model.lm_head) if index == len(layers) - 1 else nn.Identity()

    def forward(self, x):
        x = self.embedding(x)
        tables = self.rotary(x, torch.arange(x.size(1))[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.head(x)


def pipeline(case, count):
    """1F1B for two stages, and ZB-V for four."""
    model, rank, ids = loop.cast(_built(case), case), dist.get_rank(), case.ids()
    indices = [rank] if count == 2 else [rank, count - 1 - rank]
    modules = nn.ModuleList(Stage(model, index, loop.balanced(case, count)) for index in indices)
    device, tied = torch.device("cpu"), model.config.tie_word_embeddings and count == 2
    stages = [pipelining.PipelineStage(m, i, count, device) for m, i in zip(modules, indices, strict=True)]
    if count == 2:
        schedule = pipelining.Schedule1F1B(stages[0], case.microbatches, loop.loss_function(case))
    else:  # Its scaling spoils the gradient of a tied weight, and Adam needs none.
        schedule = pipelining.ScheduleZBVZeroBubble(
            stages, case.microbatches, loop.loss_function(case), scale_grads=False
        )
    optimizer, table = loop.optimizer_for(modules.parameters()), model.lm_head.weight if tied else None

    def step():
        losses = []
        ends = {"target": loop.targets_of(ids), "losses": losses} if count - 1 in indices else {}
        schedule.step(*[ids] * (0 in indices), return_outputs=False, **ends)
        if tied:
            dist.all_reduce(table.grad)
        optimizer.step()
        optimizer.zero_grad()
        return sum(float(loss.detach()) for loss in losses) / case.microbatches

    return step
