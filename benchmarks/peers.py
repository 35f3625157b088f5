"""Each layout composed by hand from upstream's parts, as a careful user would.

Each function takes a fresh model and the global batch, and returns a step. The step runs forward and
backward, and returns this rank's term of the mean loss.
"""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.distributed import DistributedConfig


def targets_of(ids):
    return F.pad(ids[:, 1:], (0, 1), value=-100)


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def data_parallel_step(model, ids):
    rows = ids.chunk(dist.get_world_size())[dist.get_rank()]

    def step():
        loss = mean_loss(model(rows, use_cache=False).logits, targets_of(rows))
        loss.backward()
        return loss.detach() / dist.get_world_size()

    return model.parameters, step


def ddp(model, ids):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
    return data_parallel_step(model, ids)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (model.model.embed_tokens, *model.model.layers):
        fully_shard(layer, mesh=mesh)
    # The root keeps the norm and the head, which backward needs at once.
    return fully_shard(model, mesh=mesh)


def fsdp(model, ids):
    return data_parallel_step(sharded(model), ids)


def tensor(model, ids, sequence_parallel=True):
    stream = Shard(1) if sequence_parallel else Replicate()
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "lm_head": ColwiseParallel(input_layouts=stream, use_local_output=False),
    }
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel(output_layouts=stream)
    # Gathering at each module's door makes one collective of its projections' three or two.
    plan["model.layers.*.mlp"] = PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate())
    plan["model.layers.*.self_attn"] = PrepareModuleInput(
        input_kwarg_layouts={"hidden_states": stream},
        desired_input_kwarg_layouts={"hidden_states": Replicate()},
    )
    if sequence_parallel:
        for name in ("layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm"):
            plan[f"model.{name}"] = SequenceParallel(use_local_output=True)
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    positions = torch.arange(ids.size(1))[None]

    def step():
        with loss_parallel():
            loss = mean_loss(model(ids, position_ids=positions, use_cache=False).logits, targets_of(ids))
            loss.backward()
        return loss.detach().full_tensor() / dist.get_world_size()

    return model.parameters, step


def all_gather_context(model, ids):
    """As Llama 3 has it: each rank holds two zig-zag chunks of the queries, and gathers all keys."""
    size, rank, length = dist.get_world_size(), dist.get_rank(), ids.size(1)
    chunks = torch.arange(length).chunk(2 * size)
    held = [torch.cat([chunks[r], chunks[-1 - r]]) for r in range(size)]
    natural, own = torch.cat(held).argsort(), held[rank]

    def attention(module, q, k, v, mask, scaling=None, **_):
        both = funcol.all_gather_single(torch.stack([k, v]).movedim(3, 0).contiguous(), 0, dist.group.WORLD)
        k, v = both[natural].movedim(0, 3)
        outputs = []
        for queries, places in zip(q.chunk(2, 2), own.chunk(2), strict=True):
            seen = int(places[-1]) + 1
            visible = places[:, None] >= torch.arange(seen)
            keys, values = k[:, :, :seen], v[:, :, :seen]
            outputs.append(
                F.scaled_dot_product_attention(queries, keys, values, visible, scale=scaling, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2), None

    AttentionInterface.register("all_gather", attention)
    model.config._attn_implementation = "all_gather"
    model, targets = sharded(model), targets_of(ids)
    tokens = int((targets != -100).sum())

    def step():
        logits = model(ids[:, own], position_ids=own[None], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), targets[:, own].flatten(), reduction="sum") / tokens
        (loss * size).backward()  # FSDP2 averages.
        return loss.detach()

    return model.parameters, step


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


def pipeline(model, ids, layers):
    """1F1B for two stages, and ZB-V for four."""
    rank, count = dist.get_rank(), len(layers)
    indices = [rank] if count == 2 else [rank, count - 1 - rank]
    modules = nn.ModuleList(Stage(model, index, layers) for index in indices)
    device = torch.device("cpu")
    stages = [pipelining.PipelineStage(m, i, count, device) for m, i in zip(modules, indices, strict=True)]
    if count == 2:
        schedule = pipelining.Schedule1F1B(stages[0], len(ids), mean_loss)
    else:
        schedule = pipelining.ScheduleZBVZeroBubble(stages, len(ids), mean_loss)

    def step():
        losses = []
        ends = {"target": targets_of(ids), "losses": losses} if count - 1 in indices else {}
        schedule.step(*[ids] * (0 in indices), return_outputs=False, **ends)
        return sum(losses, torch.zeros(())).detach() / len(ids)

    return modules.parameters, step


def transformers_experts(model, ids):
    size = dist.get_world_size()
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        layout = DistributedConfig(fsdp_size=size, ep_size=size)
        model = AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=layout).train()
        dist.barrier()
    return data_parallel_step(model, ids)
