"""All five dimensions composed by hand, from upstream's parts and ours, with no `parallelize`.

torch-5d launch --nproc 16 examples/by_hand.py    # learns this file's bytes
"""

from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AttentionInterface, Qwen3MoeConfig, Qwen3MoeForCausalLM

import torch_5d as t5
from torch_5d.pipeline import ScheduleDualPipeV

MICROBATCHES, LENGTH = 4, 32


def build():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=4, **sizes, **experts))


class Stage(nn.Module):
    """Some of the model's blocks. The first stage has the embedding too, and the last the head."""

    def __init__(self, model, index, stages):
        super().__init__()
        core, blocks = model.model, len(model.model.layers) // stages
        self.embedding = core.embed_tokens if index == 0 else None
        self.rotary, self.blocks = core.rotary_emb, core.layers[index * blocks : (index + 1) * blocks]
        self.norm, self.head = (core.norm, model.lm_head) if index == stages - 1 else (None, None)

    def forward(self, x, positions, targets):
        x = self.embedding(x) if self.embedding else x
        angles = self.rotary(x, positions)
        for block in self.blocks:
            x = block(x, position_embeddings=angles)  # [b, s/cp/tp, h]
        return self.head(self.norm(x), labels=targets) if self.head else x


def attention(module, q, k, v, mask, *, group, scaling, **_):
    return t5.ring_attention(q, k, v, group=group, scale=scaling).transpose(1, 2), None


def compose(model, mesh):
    """This rank's stages, and their schedule."""
    parallelize_module(model, mesh["tp"], t5.sharding_plan(model, sequence_parallel=True, fused_loss=True))
    # Experts are spread over the cp ranks, so FSDP2 shards them over dp alone.
    parallelize_module(model, mesh["cp"], {"model.layers.*.mlp.experts": t5.ExpertParallel()})
    AttentionInterface.register("ring", partial(attention, group=mesh.get_group("cp")))
    model.set_attn_implementation("ring")

    rank, count = mesh.get_local_rank("pp"), 2 * mesh["pp"].size()
    dense, stages = mesh["dp", "cp"]._flatten(), []
    for index in (rank, count - 1 - rank):
        stage = Stage(model, index, count)
        for block in stage.blocks:
            fully_shard(block.mlp.experts, mesh=mesh["dp"])
            fully_shard(block, mesh=dense)
        for module in fully_shard(stage, mesh=dense).modules():
            if isinstance(module, FSDPModule):  # Each rank has a part of the loss, so gradients add up.
                module.set_gradient_divide_factor(1)
                module.set_force_sum_reduction_for_comms(True)
        device = torch.device(mesh.device_type)
        stages.append(PipelineStage(stage.to(device), index, count, device, group=mesh.get_group("pp")))
    schedule = ScheduleDualPipeV(stages, MICROBATCHES, lambda total, _, tokens: total / tokens, False)
    return nn.ModuleList(stage.submod for stage in stages), schedule


def forward_backward(schedule, mesh, rows):
    """`rows` is this data rank's. Returns the mean loss of the global batch."""
    whole = rows, torch.arange(rows.size(1)).expand_as(rows), F.pad(rows[:, 1:], (0, 1), value=-100)
    ids, positions, targets = (
        t5.context.shard(x.to(mesh.device_type), mesh.get_group("cp"), 1) for x in whole
    )
    tokens, losses = rows[:, 1:].numel() * mesh["dp"].size(), []
    inputs = [ids] if mesh.get_local_rank("pp") == 0 else []
    given = {"positions": positions, "targets": targets, "loss_kwargs": {"tokens": tokens}}
    schedule.step(*inputs, **given, losses=losses, return_outputs=False)
    loss = sum(losses, torch.zeros((), device=ids.device)) / mesh["tp"].size()
    dist.all_reduce(loss)
    return loss


def train(steps=5):
    mesh = t5.init_mesh(pp=2, cp=2, tp=2)  # dp takes the ranks that are left
    stages, schedule = compose(build(), mesh)
    optimizer = torch.optim.AdamW(stages.parameters(), lr=1e-2, foreach=False)
    text = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH, 1)

    torch.manual_seed(mesh.get_local_rank("dp"))
    for step in range(1, steps + 1):
        loss = forward_backward(schedule, mesh, text[torch.randint(len(text), (MICROBATCHES,))])
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    train()
