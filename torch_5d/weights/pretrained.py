"""Matches a model's tensors with those in safetensors files."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from torch_5d.core.errors import PlanError
from torch_5d.core.shard_spec import Box, corner
from torch_5d.models.hf import mtp, peft_files, tensor_names
from torch_5d.weights.boxes import replaced
from torch_5d.weights.errors import some
from torch_5d.weights.stored_tensor import FLOATS, StoredTensor


@dataclass(frozen=True)
class Resized:
    """A stored tensor with fewer or more rows. A new token starts as the mean of the old ones."""

    stored: StoredTensor
    shape: tuple[int, ...]

    def fill(self, box: Box, out: Tensor) -> None:
        if self.shape == self.stored.shape:
            return self.stored.fill(box, out)
        old = max(min(box[0].stop, self.stored.shape[0]) - box[0].start, 0)
        self.stored.fill(replaced(box, 0, box[0].start, box[0].start + old), out[:old])
        if old < len(out):
            out[old:].copy_(self._mean[box[1:]])

    @cached_property
    def _mean(self) -> Tensor:
        """Of whole rows in a fixed order, so that every layout gets the same bits."""
        rows, *rest = self.stored.shape
        total, step = torch.zeros(rest, dtype=torch.float64, device="cpu"), max(2**22 // math.prod(rest), 1)
        for start in range(0, rows, step):
            total += self.stored.read((slice(start, min(start + step, rows)), *corner(rest))).sum(0)
        return total / rows


def match(
    model: nn.Module,
    tensors: Sequence[tuple[Tensor, list[str]]],
    stored: dict[str, StoredTensor],
    weights: str,
    grows: bool,
) -> dict[str, Resized]:
    """What is `stored` of `tensors`, each under the first of its names.

    Only buffers, adapters and a classifier's head may be absent. If it `grows`, it may have more tokens.
    """
    base, state = peft_files.base(model), model.state_dict()
    growing = {id(x) for x in tensor_names.vocabulary_weights(base)} if grows else set()
    keys = {name: key for name in state if (key := peft_files.base_name(model, name))}
    if tensor_names.is_transformers(base):
        stored = mtp.under_our_names(stored, keys.values())
        stored = tensor_names.convert(base, stored, {key: state[name] for name, key in keys.items()})
    ties = tensor_names.ties(base).items()
    found: dict[str, Resized] = {}
    missing, fresh, head = list[str](), list[str](), tensor_names.classifier_modules(base)
    for tensor, names in tensors:
        wanted = [keys[name] for name in names if name in keys]
        if ".modules_to_save." in names[0] and wanted and wanted[0] not in stored:
            # PEFT's copy of a tied weight, which the files have under its other name.
            wanted += [name for pair in ties if wanted[0] in pair for name in pair]
        copies = {key: stored[key] for key in wanted if key in stored}
        for key, copy in copies.items():
            _check(key, tensor, copy, weights, id(tensor) in growing)
        if copies:
            _check_tie(copies, weights)
            found[names[0]] = Resized(
                next(iter(copies.values())).dequantised_to(tensor.dtype), tuple(tensor.shape)
            )
        elif wanted and isinstance(tensor, nn.Parameter) and not tensor_names.may_be_missing(base, wanted[0]):
            (fresh if wanted[0].partition(".")[0] in head else missing).append(wanted[0])
    used = set(keys.values())
    unused = tensor_names.unexpected(base, [key for key in stored if key not in used])
    # An MTP module that is stored in part, or under other names, must not start afresh.
    begun = any(mtp.NAME in key for key in stored)
    if not begun and (absent := list(filter(mtp.is_ours, missing))):
        warnings.warn(f"{weights} has no multi-token prediction module, so it is initialised.", stacklevel=4)
        missing = [key for key in missing if key not in absent]
    if missing:
        instead = f" It holds {some(unused)} instead." if unused else ""
        raise PlanError(
            f"{weights} lacks {some(missing)}.{instead} Build the model from the checkpoint's own config."
        )
    if fresh:
        warnings.warn(
            f"{weights} has no {some(fresh)}, so the classifier's head is initialised.", stacklevel=4
        )
    if unused:
        warnings.warn(f"{type(model).__name__} does not use {some(unused)} of {weights}.", stacklevel=4)
    return found


def _check(name: str, tensor: Tensor, stored: StoredTensor, weights: object, grows: bool) -> None:
    for piece in stored.pieces:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and piece.dtype not in FLOATS:
            raise PlanError(
                f"{weights} is quantised: {piece.key} is {piece.dtype}, and has no fp8 or MXFP4 scales "
                "beside it. Use an unquantised checkpoint."
            )
    grown = grows and stored.shape[1:] == tensor.shape[1:] and stored.shape[0] < len(tensor)
    if stored.shape != tuple(tensor.shape) and not grown:
        raise PlanError(
            f"{name} has shape {list(tensor.shape)} in the model and {list(stored.shape)} in {weights}. "
            "Build the model from the checkpoint's own config."
        )


def _check_tie(copies: dict[str, StoredTensor], weights: object) -> None:
    """A corner tells weights that were trained apart from one weight stored twice."""
    first, *others = copies
    box = corner([min(n, 16) for n in copies[first].shape])
    for other in others:
        if not torch.equal(*(copies[key].read(box).nan_to_num() for key in (first, other))):
            raise PlanError(
                f"The model ties {other} to {first}, but they differ in {weights}. Build the model untied."
            )
