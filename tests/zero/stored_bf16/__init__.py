"""A checkpoint with weights and moments in bf16. `make` wrote it at commit 0772fbe: never run it later."""

import tempfile
from pathlib import Path

import torch

import torch_5d as t5
from tests.invariant import share
from tests.tiny import batch, tiny

FOLDER = Path(__file__).parent / "checkpoint"


def build():
    return tiny("llama", hidden_size=8, intermediate_size=8, num_hidden_layers=1).bfloat16()


def train(model, optimizer, seeds):
    losses = []
    for seed in seeds:
        losses.append(model.forward_backward(share(batch(seed), model)).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def make():
    """Its `extra` has the state as it was saved, and the next two losses."""
    model = t5.parallelize(build(), t5.init_mesh())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    train(model, optimizer, (0, 1))
    with tempfile.TemporaryDirectory() as folder:
        t5.save(folder, model, optimizer)
        losses = train(model, optimizer, (2, 2))
        t5.load(folder, model, optimizer)
    state = {
        name: [x.full_tensor() for x in (p.detach(), *map(optimizer.state[p].get, ("exp_avg", "exp_avg_sq")))]
        for name, p in model.named_parameters()
    }
    t5.save(FOLDER, model, optimizer, {"state": state, "losses": losses})
