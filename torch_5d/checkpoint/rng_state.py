"""The global generators of torch, the accelerator, Python and NumPy."""

import json
import random
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_5d.checkpoint.reader import Reader
from torch_5d.weights.safetensors_io import raw
from torch_5d.weights.tiled import as_tensor


def states(device: torch.device) -> dict[str, bytes]:
    found = {"torch": bytes(raw(torch.get_rng_state())), "python": _json(random.getstate())}
    if device.type != "cpu":
        found[device.type] = bytes(raw(torch.get_device_module(device).get_rng_state(device)))
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = _json(numpy.get_state(legacy=False))
    return found


def _json(state: Any) -> bytes:
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":")).encode()


def marks(own: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(state) for name, state in own.items()}


def alike(everyone: Sequence[Mapping[str, int]]) -> list[str]:
    """The generators that all ranks had in one state."""
    return [name for name, mark in everyone[0].items() if all(one.get(name) == mark for one in everyone)]


def read(reader: Reader, rank: int, size: int, data_rank: int) -> dict[str, bytes]:
    """A rank gets its own states back, or on another layout those of a rank that read the same data.

    A new share of the data gets only the states that all had, since another's would repeat its samples.
    """
    saved = reader.manifest.random
    data_ranks = saved["data_ranks"]
    if len(data_ranks) == size and data_ranks[rank] == data_rank:
        return reader.own(rank, "random.")
    if data_rank in data_ranks:
        return reader.own(data_ranks.index(data_rank), "random.")
    return {name: state for name, state in reader.own(0, "random.").items() if name in saved["alike"]}


def restore(saved: Mapping[str, bytes], device: torch.device) -> None:
    for name, state in saved.items():
        if name == "torch":
            torch.set_rng_state(as_tensor(state))
        elif name == device.type:
            torch.get_device_module(device).set_rng_state(as_tensor(state), device)
        elif name == "python":
            version, words, gauss = json.loads(state)
            random.setstate((version, tuple(words), gauss))
        elif name == "numpy" and "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(json.loads(state))
