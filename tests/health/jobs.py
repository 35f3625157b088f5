"""Whole jobs that may die, as processes with no launcher: rank 0 hosts the store."""

import multiprocessing
import os
import socket
import sys
import time
import warnings
from datetime import timedelta

import torch.distributed as dist

from tests.invariant import Layout, sgd, share
from tests.tiny import batch, tiny


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _rank(program, rank, size, port, folder, seconds):
    with open(folder / f"{rank}.log", "w") as log:
        os.dup2(log.fileno(), 2)
    sys.stderr = os.fdopen(2, "w", buffering=1)
    warnings.filterwarnings("ignore", "Rank . is slow")
    address, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=seconds)
    dist.init_process_group("gloo", address, timeout, size, rank)
    program(rank)


def run(program, size, folder, seconds=600):
    """Each rank's exit status, which is None if it has not ended, and what it wrote to stderr."""
    port = free_port()
    ranks = [
        multiprocessing.Process(target=_rank, args=(program, rank, size, port, folder, seconds))
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 60
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    return statuses, [(folder / f"{rank}.log").read_text() for rank in range(size)]


def train(layout, *, family="llama", between=None, within=None, block=0, steps=3):
    """`between(step)` runs before each step, and `within(step, count)` in each forward of one block."""
    model, now = tiny(family, num_hidden_layers=4), []
    layer = model.model.layers[block]
    model = Layout(**layout).apply(model)
    optimizer = sgd(model)

    def hook(*_):
        now[1] += 1
        within(now[0], now[1] - 1)

    if within:
        layer.mlp.register_forward_pre_hook(hook)
    for step in range(steps):
        now[:] = step, 0
        if between:
            between(step)
        model.forward_backward(share(batch(step, rows=16), model))
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model
