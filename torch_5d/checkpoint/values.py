"""Python values as JSON, with their tensors set aside. Decoding makes only the types named here."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.weights.safetensors_io import DTYPE_NAMES, DTYPES


def encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the tensors in `value` to `tensors`, under keys that start with `key`."""
    try:
        return _encode(value, key, tensors)
    except RecursionError:
        raise ValueError(f"{key} contains itself, or is nested too deeply to be saved.") from None


def _encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        case list() | tuple():
            items = [_encode(item, f"{key}[{i}]", tensors) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        case Mapping():
            pairs = [(k, _encode(item, f"{key}[{k!r}]", tensors)) for k, item in value.items()]
            if all(isinstance(k, str) for k in value):
                return {"dict": dict(pairs)}
            return {"items": [[_encode(k, f"A key of {key}", tensors), item] for k, item in pairs]}
        case torch.dtype() if value in DTYPE_NAMES:
            return {"dtype": DTYPE_NAMES[value]}
        case Tensor():
            check(value, key)
            tensors[key] = value.detach()
            return {"tensor": key}
    raise ValueError(
        f"{key} is a {type(value).__name__}, which cannot be saved: a checkpoint holds JSON values and "
        "tensors, and no pickles. Convert it, or pass its state_dict() if it has one."
    )


def check(x: Tensor, key: str) -> None:
    if isinstance(x, DTensor):
        raise ValueError(f"{key} is a DTensor that parallelize did not make. Pass its full_tensor().")
    if x.is_meta:
        raise ValueError(f"{key} is on the meta device. Give it memory first, as parallelize does.")
    if x.layout != torch.strided or x.is_nested or x.dtype not in DTYPE_NAMES:
        raise ValueError(f"{key} is {x.layout} {x.dtype}, which safetensors cannot hold. Convert it.")


def decode(value: Any, tensor: Callable[[str], Tensor]) -> Any:
    match value:
        case list():
            return [decode(item, tensor) for item in value]
        case {"dict": items}:
            return {key: decode(item, tensor) for key, item in items.items()}
        case {"items": pairs}:
            return {decode(key, tensor): decode(item, tensor) for key, item in pairs}
        case {"tuple": items}:
            return tuple(decode(items, tensor))
        case {"float": text}:
            return float(text)
        case {"dtype": name}:
            return DTYPES[name]
        case {"tensor": key}:
            return tensor(key)
        case dict():
            raise ValueError(f"unknown kind of value {list(value)}")
    return value
