"""A user's batch, checked and brought to one form. No collective happens here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core.errors import suggest
from torch_5d.models.adapter import Adapter
from torch_5d.models.parts import Parts
from torch_5d.models.wiring import Wiring

IGNORED = -100
KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "loss_weights", "extras")

Batch = Mapping[str, Any] | list[Mapping[str, Any]]


@dataclass(frozen=True)
class Limits:
    """What the model can take."""

    inputs: int  # the embedding's rows
    outputs: int  # the head's
    positions: int | None
    takes_positions: bool
    takes_documents: bool
    takes_padding: bool

    @classmethod
    def of(cls, parts: Parts, adapter: Adapter, wiring: Wiring, maskable: bool) -> "Limits":
        return cls(
            inputs=parts.embedding.num_embeddings,
            outputs=parts.head.out_features,
            positions=wiring.positions,
            takes_positions="position_ids" in adapter.arguments,
            takes_documents=maskable,
            takes_padding=maskable or "attention_mask" in adapter.arguments,
        )


@dataclass
class Rows:
    """Tensors of [rows, length]. Place i of the last three is about token i + 1."""

    ids: Tensor
    positions: Tensor
    documents: Tensor | None
    padding: Tensor | None
    targets: Tensor
    weights: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "Rows":
        cut = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        return dataclasses.replace(self, **cut, extras={key: x[rows] for key, x in self.extras.items()})

    def checksum(self) -> int:
        """Of all that decides which messages a rank sends."""
        total = hash(tuple(self.ids.shape))
        for x in (self.ids, self.positions, self.targets, self.padding):
            if x is not None:
                odd = torch.arange(1, 2 * x.numel() + 1, 2, device="cpu")
                total = hash((total, int((x.flatten() * odd).sum())))
        return total


def blank(rows: int, length: int) -> Rows:
    """Rows that count for nothing, for a rank that must keep step with others."""
    ids = torch.zeros(rows, length, dtype=torch.long, device="cpu")
    return Rows(ids, ids, None, None, ids + IGNORED)


def read(batch: Any, limits: Limits) -> Rows:
    """Raises `ValueError` for a batch that is wrong in any way."""
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"A batch is a dict of tensors or a list of such dicts, not a {type(batch).__name__}."
        )
    for key in batch:
        if key not in KEYS:
            raise ValueError(f"The batch has an unknown key {key!r}. {suggest(str(key), KEYS)}")
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.size(1) == 0:
        found = f"shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ValueError(f"The batch needs input_ids, a tensor of [rows, length], but has {found}.")
    shape = ids.shape
    ids = _within(_integers(ids, "input_ids", shape), "input_ids", limits.inputs)
    positions, starts = _positions(batch.get("position_ids"), shape, limits)
    padding = _padding(batch.get("attention_mask"), shape, starts, limits)
    if (labels := batch.get("labels")) is not None:
        labels = _integers(labels, "labels", shape)
    else:
        labels = ids.masked_fill(~_follows(starts, padding), IGNORED)
    _within(labels[labels != IGNORED], "labels", limits.outputs, f", or {IGNORED} to ignore a token")
    weights = batch.get("loss_weights")
    if weights is not None and not _shaped(weights, "loss_weights", shape).isfinite().all():
        raise ValueError("loss_weights holds a NaN or an infinity. Use finite weights.")
    extras = {} if batch.get("extras") is None else batch["extras"]
    if not isinstance(extras, Mapping) or not all(isinstance(key, str) for key in extras):
        raise ValueError(f"extras is a {type(extras).__name__}. Use a dict from names to tensors.")
    return Rows(
        ids,
        positions,
        starts.cumsum(1) if starts[:, 1:].any() else None,
        padding,
        F.pad(labels[:, 1:], (0, 1), value=IGNORED),
        None if weights is None else weights.detach().roll(-1, 1),
        {
            key: _shaped(x, f"extras[{key!r}]", shape, more=True).detach().roll(-1, 1)
            for key, x in extras.items()
        },
    )


def _shaped(x: Any, name: str, shape: torch.Size, more: bool = False) -> Tensor:
    if not isinstance(x, Tensor) or (x.shape[:2] if more else x.shape) != shape:
        found = f"has the shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise ValueError(f"{name} {found}. Use a tensor shaped like input_ids, {tuple(shape)}.")
    return x


def _integers(x: Any, name: str, shape: torch.Size) -> Tensor:
    if _shaped(x, name, shape).is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise ValueError(f"{name} has the dtype {x.dtype}. Use torch.long.")
    return x.to("cpu", torch.long)


def _within(x: Tensor, name: str, size: int, note: str = "", what: str = "vocabulary") -> Tensor:
    if len(outside := x[(x < 0) | (x >= size)]):
        raise ValueError(
            f"{name} holds {int(outside[0])}, outside the model's {what} of {size}. "
            f"Use 0 to {size - 1}{note}."
        )
    return x


def _positions(given: Any, shape: torch.Size, limits: Limits) -> tuple[Tensor, Tensor]:
    """Each token's position, and whether it starts a document."""
    positions = counted = torch.arange(shape[1], device="cpu").expand(shape)
    if given is not None:
        one_for_all = isinstance(given, Tensor) and given.shape == (1, shape[1])
        positions = _integers(given.expand(shape) if one_for_all else given, "position_ids", shape)
    if not limits.takes_positions and not torch.equal(positions, counted):
        raise ValueError("The model's forward takes no position_ids, so it cannot use these. Leave them out.")
    if limits.positions is not None:
        _within(positions, "position_ids", limits.positions, ": shorten the rows", "table of positions")
    starts = F.pad(positions.diff() != 1, (1, 0), value=True)
    if not limits.takes_documents and starts[:, 1:].any():
        raise ValueError(
            "The batch has packed documents, but the model's blocks mix tokens in a way that we cannot mask. "
            "Give each document a row, or attend with scaled_dot_product_attention and no attn_mask."
        )
    return positions, starts


def _padding(mask: Any, shape: torch.Size, starts: Tensor, limits: Limits) -> Tensor | None:
    if mask is None:
        return None
    mask = _shaped(mask, "attention_mask", shape).cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask holds values other than 0 and 1. Mark documents with position_ids.")
    padding = mask == 0
    if not limits.takes_padding and (padding[:, :-1] & ~padding[:, 1:]).any():
        raise ValueError(
            "The batch has padding before real tokens, but the model's forward takes no attention_mask and "
            "its blocks mix tokens in a way that we cannot mask. Pad on the right."
        )
    return padding if padding.any() else None


def _follows(starts: Tensor, padding: Tensor | None) -> Tensor:
    """Whether a token is real, and comes after another real token of its document."""
    if padding is None:
        return ~starts
    before = (~padding).cumsum(1) - (~padding).long()
    return ~padding & (before > (before * starts).cummax(1).values)
