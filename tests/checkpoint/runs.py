"""Short training runs, parallel or plain."""

import threading
from unittest import mock

import torch
from torch import nn

import torch_5d as t5
from tests import tiny
from tests.invariant import plain_loss, share
from torch_5d.weights import safetensors_io


def adamw(model, **options):
    """With an eps that keeps rounding from deciding a step's sign."""
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-3} | options)


def train(model, optimizers, steps, scheduler=None):
    losses = []
    for step in steps:
        batch = tiny.batch(step)
        if hasattr(model, "forward_backward"):
            loss = model.forward_backward(share(batch, model))
        else:
            (loss := plain_loss(model, batch)).backward()
        losses.append(loss.item())
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return losses


def state(model):
    if hasattr(model, "forward_backward"):
        return t5.full_state_dict(model)
    return {name: x.clone() for name, x in model.state_dict().items()}


def blank(model):
    """So that a tensor which `load` misses cannot pass for loaded."""
    with torch.no_grad():
        for x in model.state_dict().values():
            x.fill_(0.5)
    return model


class Small(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, width), nn.Linear(width, 4)
        self.gain = nn.Parameter(torch.rand(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.count += 1
        return self.outer(self.inner(x).tanh()) * self.gain


def step_small(model, optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        (loss := model(torch.randn(3, 4)).square().sum()).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def files(folder):
    """Everything below it, hidden or not."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    path.write_bytes(data)


def held_back(gate: threading.Event):
    """A writer that starts only once the gate opens."""
    write = safetensors_io.write_shard
    return mock.patch.object(safetensors_io, "write_shard", lambda *args: gate.wait(30) and write(*args))


def full_disk(after=100):
    """Files take this many bytes, and no more."""
    write = safetensors_io.write_file

    def limited(path, parts):
        write(path, [b"".join(parts)[:after]])
        raise OSError(28, "No space left on device")

    return mock.patch.object(safetensors_io, "write_file", limited)
