"""A GPT in plain PyTorch, and the spec that lets it run under data, tensor, context and pipeline parallelism.

python examples/gpt.py --check                  # compares a layout with one process
torch-5d launch --nproc 4 examples/gpt.py       # learns this file's bytes
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torch_5d as t5
from torch_5d.tensor import Column, Row

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 256, 64, 64, 4, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        # The number of heads is left to -1, because a tensor rank has only some of them.
        q, k, v = (y.unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2) for y in self.c_attn(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, idx, position_ids=None):
        """Taking `position_ids` is what allows packed documents."""
        if position_ids is None:
            position_ids = torch.arange(idx.size(1), device=idx.device)
        x = self.wte(idx) + self.wpe(position_ids)
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


cuts = {
    "h.*.attn.c_attn": Column("qkv", heads=HEADS),
    "h.*.attn.c_proj": Row(heads=HEADS),
    "h.*.mlp.0": Column(),
    "h.*.mlp.2": Row(),
}
t5.register(GPT, t5.ModelSpec(embedding="wte", blocks="h", norm="ln_f", head="lm_head", tensor_plan=cuts))


def train(steps=10):
    torch.manual_seed(0)
    model = t5.parallelize(GPT(), t5.init_mesh(pp=2, tp=2), t5.Plan(microbatches=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, POSITIONS, 1)

    torch.manual_seed(model.data_rank)
    for step in range(1, steps + 1):
        loss = model.forward_backward({"input_ids": rows[torch.randint(len(rows), (8,))]})
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    if "--check" in sys.argv:
        print(t5.testing.check(GPT(), cp=2, tp=2))
    else:
        train()
