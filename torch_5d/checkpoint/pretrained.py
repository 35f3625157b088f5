"""Matches a model's tensors with those in safetensors files."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_5d.checkpoint.boxes import extent
from torch_5d.checkpoint.errors import some
from torch_5d.checkpoint.files import list_tensors
from torch_5d.checkpoint.stored import Stored
from torch_5d.core.errors import PlanError
from torch_5d.models import hf_files, peft_files

_FLOATS = ("F16", "BF16", "F32", "F64")


def match(
    model: nn.Module, tensors: Sequence[tuple[Tensor, list[str]]], weights: str | os.PathLike[str]
) -> dict[str, Stored]:
    """What `weights` holds of `tensors`, each under the first of its names.

    Only buffers and PEFT's adapters may be absent.
    """
    stored, base, state = list_tensors(weights), peft_files.base(model), model.state_dict()
    keys = {name: key for name in state if (key := peft_files.base_name(model, name))}
    if hf_files.is_transformers(base):
        stored = hf_files.convert(base, stored, {key: state[name] for name, key in keys.items()})
    found: dict[str, Stored] = {}
    missing = []
    for tensor, names in tensors:
        wanted = [keys[name] for name in names if name in keys]
        copies = {key: stored[key] for key in wanted if key in stored}
        for key, copy in copies.items():
            _check(key, tensor, copy, weights)
        if copies:
            _check_tie(copies, weights)
            found[names[0]] = next(iter(copies.values()))
        elif wanted and isinstance(tensor, nn.Parameter) and not hf_files.may_be_missing(base, wanted[0]):
            missing.append(wanted[0])
    used = set(keys.values())
    unused = hf_files.unexpected(base, [key for key in stored if key not in used])
    if missing:
        instead = f" It holds {some(unused)} instead." if unused else ""
        raise PlanError(
            f"{weights} lacks {some(missing)}.{instead} Build the model from the checkpoint's own config."
        )
    if unused:
        warnings.warn(f"{type(model).__name__} does not use {some(unused)} of {weights}.", stacklevel=4)
    return found


def _check(name: str, tensor: Tensor, stored: Stored, weights: object) -> None:
    for piece in stored.pieces:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and piece.dtype not in _FLOATS:
            raise PlanError(
                f"{weights} is quantised: {piece.key} is {piece.dtype}. Use an unquantised checkpoint."
            )
    if stored.shape != tuple(tensor.shape):
        raise PlanError(
            f"{name} has shape {list(tensor.shape)} in the model and {list(stored.shape)} in {weights}. "
            "Build the model from the checkpoint's own config."
        )


def _check_tie(copies: dict[str, Stored], weights: object) -> None:
    """A corner tells weights that were trained apart from one weight stored twice."""

    def corner(stored: Stored) -> Tensor:
        box = tuple(slice(0, min(n, 16)) for n in stored.shape)
        out = torch.empty(extent(box), dtype=torch.float64, device="cpu")
        stored.fill(box, out)
        return out.nan_to_num()

    first, *others = copies
    for other in others:
        if not torch.equal(corner(copies[first]), corner(copies[other])):
            raise PlanError(
                f"The model ties {other} to {first}, but they differ in {weights}. Build the model untied."
            )
