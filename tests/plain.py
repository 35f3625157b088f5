"""Models of a user's own, with their specs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import torch_5d as t5
from tests.tiny import randomise
from torch_5d.tensor import Column, Region, Row

WIDTH, HEAD = 16, 4


class Attention(nn.Module):
    def __init__(self, heads, kv_heads):
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        self.qkv = nn.Linear(WIDTH, (heads + 2 * kv_heads) * HEAD)
        self.out = nn.Linear(heads * HEAD, WIDTH)

    def forward(self, x, turn):
        heads = self.qkv(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        return self.out(self.attend(q * turn, k * turn, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    def __init__(self, heads, kv_heads, hidden):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(heads, kv_heads)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, WIDTH))
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x, turn):
        x = x + self.attention(self.norm1(x), turn)
        return x + self.gain * self.mlp(self.norm2(x))


class Net(nn.Module):
    """Learned positions, and a table by position that every block takes."""

    def __init__(self, heads=4, kv_heads=2, hidden=24, block=Block):
        super().__init__()
        self.tokens, self.places = nn.Embedding(37, WIDTH, padding_idx=3), nn.Embedding(16, WIDTH)
        self.blocks = nn.ModuleList(block(heads, kv_heads, hidden) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 37)

    def forward(self, ids):
        places = torch.arange(ids.size(1), device=ids.device)
        turn = torch.cos(places[:, None] * torch.arange(HEAD, device=ids.device) / 3)
        return self.head(self.norm(self.body(self.tokens(ids) + self.places(places), turn)))

    def body(self, x, turn):
        for block in self.blocks:
            x = block(x, turn)
        return x


def spec(heads=4, kv_heads=2, **overrides):
    counts = {"heads": heads, "kv_heads": kv_heads}
    plan = {
        "blocks.*.attention": Region(attributes=lambda q, kv: {"heads": q, "kv_heads": kv}, **counts),
        "blocks.*.attention.qkv": Column("qkv", **counts),
        "blocks.*.attention.out": Row(**counts),
        "blocks.*.mlp.0": ColwiseParallel(),
        "blocks.*.mlp.2": RowwiseParallel(),
    }
    names = {"embedding": "tokens", "blocks": "blocks", "norm": "norm", "head": "head", "tensor_plan": plan}
    return t5.ModelSpec(**names | overrides)


def net(cls=Net, **options):
    return randomise(cls(**options))
