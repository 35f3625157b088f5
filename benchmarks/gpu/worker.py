"""What a rank of the check does."""

import importlib
import os
import sys
import time
import traceback
import warnings
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.gpu.processes import share_gpu


class Place(NamedTuple):
    rank: int
    size: int
    store: str


def _join(place, options):
    if options.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            f"torch {torch.__version__} finds no GPU. Use PYTHON=<a Python whose torch has CUDA>."
        )
    share_gpu(place.rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    backend, store = (
        dist.get_default_backend_for_device(options.device),
        dist.FileStore(place.store, place.size),
    )
    patience = timedelta(seconds=options.seconds)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=patience)
    # A slower way to the right result would pass unseen.
    warnings.filterwarnings("error", "Triton cannot start|compile=True cannot")
    if options.small and options.device == "cpu":
        torch.compile = partial(torch.compile, backend="aot_eager")


def _plant(fault):
    from torch_5d.core.gradients import Accumulator

    take = Accumulator.take

    def spoilt(accumulator):
        total = take(accumulator)
        if fault == "nan":
            total.view(-1)[-1:] = torch.nan
        return total.mul_(1.05) if fault == "scale" else total

    Accumulator.take = spoilt


def _described(error):
    traceback.print_exc()
    return f"{type(error).__name__}: {error}"[:500]


def _outcome(check, place, device):
    """It raises if this process cannot go on: the GPU has a lasting error, or other ranks wait for it."""
    began = time.perf_counter()
    try:
        found = {"result": check()}
    except Exception as error:
        if place.size > 1 and not isinstance(error, AssertionError):
            raise
        found = {"failed": _described(error)}
    if device == "cuda":
        torch.cuda.synchronize()
    return found | {"took_s": round(time.perf_counter() - began, 1)}


def run_checks(place, options, module, first, pipe):
    """Sends the checks' names, and then an outcome for each, from the one at index `first`."""
    try:
        _join(place, options)
        if options.plant:
            _plant(options.plant)
        checks = importlib.import_module(module).checks(options)
        pipe.send({"names": (names := [name for name in checks if options.only in name])})
        for name in names[first:]:
            pipe.send(_outcome(checks[name], place, options.device))
    except Exception as error:
        pipe.send({"fatal": _described(error)})
    time.sleep(options.seconds)  # until it is ended, since the others may still need its messages


def _load_data(*_):
    time.sleep(3600)


def train_with_fault(place, options, fault, log):
    """Rank 1 hangs in its second step. What the rank prints goes to `log`."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    sys.stderr = os.fdopen(2, "w", buffering=1)
    _join(place, options)
    import torch_5d as t5
    from benchmarks.gpu import models

    # First with no limit, while kernels compile.
    for timeout, culprit in ((float("inf"), None), (10 if options.device == "cuda" else 2, 1)):
        plain = models.build("llama", options)
        mlp = plain.model.layers[0].mlp
        model = t5.parallelize(plain, t5.init_mesh(device=options.device), t5.Plan(timeout=timeout))
        for step in range(2):
            if (step, place.rank) == (1, culprit):
                {
                    "host": _load_data,
                    "backward": partial(mlp.register_full_backward_pre_hook, _load_data),
                    "kernel": lambda: torch.cuda._sleep(10**11),  # cycles: about a minute
                }[fault]()
            model.forward_backward(models.batch("plain", options))
            float(model.clip_grad_norm_(1.0))
