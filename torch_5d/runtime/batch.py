"""A user's batch, checked and brought to one form. No collective happens here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core.errors import suggest
from torch_5d.health.fingerprint import sampled
from torch_5d.models.adapter import ModelAdapter
from torch_5d.models.hf import structure
from torch_5d.models.hf.structure import Task
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace.wiring import Wiring
from torch_5d.models.vision.spec import Vision
from torch_5d.runtime import collated
from torch_5d.runtime import images as with_images
from torch_5d.runtime.classifiers import checked_values, loss_of, scoring_places
from torch_5d.runtime.extras import EXTRAS, check_not_logits, tables_of
from torch_5d.runtime.images import Images
from torch_5d.tensor.loss import LossFn

IGNORED = -100
KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "loss_weights", *EXTRAS)
_UNLABELLED = object()

Batch = Mapping[str, Any] | list[Mapping[str, Any]]


@dataclass(frozen=True)
class InputSpec:
    """What the model can take."""

    inputs: int  # the embedding's rows
    outputs: int  # the head's
    positions: int | None
    takes_positions: bool
    takes_documents: bool
    takes_padding: bool
    counts_from_zero: bool = True  # whether its own positions are those that packing gives
    task: Task = Task.NEXT
    segments: int = 0  # kinds of token, if it takes token_type_ids
    untyped: bool = False  # whether its forward has no use for them
    image: tuple[int, ...] = ()  # channels, height and width
    patches: int = 0  # of an image, with its class token
    classifies: bool = False  # whether the head gives a few scores, in place of a vocabulary's logits
    skips_padding: bool = False  # whether a classifier's scores for padding are left at 0
    config: Any = None  # a classifier's, which says in each call how rows are padded and what the loss is
    vision: Vision | None = None

    @classmethod
    def of(cls, parts: ModelParts, adapter: ModelAdapter, wiring: Wiring, maskable: bool) -> "InputSpec":
        # Its rotary tables would follow each microbatch's largest position, and not the batch's.
        stretched = parts.derived and adapter.reads_longest and not adapter.by_token
        image, patches = structure.image(parts.core, parts.embedding) if parts.task is Task.IMAGE else ((), 0)
        return cls(
            inputs=getattr(parts.embedding, "num_embeddings", 0),
            outputs=parts.outputs,
            positions=wiring.positions,
            takes_positions=("position_ids" in adapter.arguments or adapter.by_token) and not stretched,
            takes_documents=maskable and adapter.enters_by_token and not wiring.ends_whole,
            counts_from_zero=adapter.counts_from_zero,
            takes_padding=maskable or "attention_mask" in adapter.arguments,
            task=parts.task,
            segments=getattr(adapter.config, "type_vocab_size", 0) if parts.task is not Task.NEXT else 0,
            untyped="token_type_ids" not in adapter.arguments,
            image=image,
            patches=patches,
            classifies=parts.task.by_row or not parts.cuts_head,
            skips_padding=adapter.by_token,
            config=adapter.config,
            vision=parts.vision,
        )

    def unlabelled(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch of a call that asks only for logits."""
        return batch if self.task is Task.NEXT else batch | {"labels": _UNLABELLED}

    @property
    def keys(self) -> tuple[str, ...]:
        if self.task is Task.IMAGE:
            return ("pixel_values", "labels", "loss_weights", *EXTRAS)
        return KEYS + ("token_type_ids",) * bool(self.segments) + (self.vision.keys if self.vision else ())


@dataclass
class CheckedBatch:
    """Tensors of [rows, length]. Targets, weights and extras lie at the places that predict them."""

    ids: Tensor
    positions: Tensor
    documents: Tensor | None
    padding: Tensor | None
    targets: Tensor
    weights: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)  # an encoder's further inputs, each [rows, ...]
    placed: bool = False  # whether the user gave the positions
    task: Task = Task.NEXT
    values: Tensor | None = None  # labels that are no class numbers. `targets` then marks those that count
    loss_fn: LossFn | None = None  # the model's own for them
    images: Images | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "CheckedBatch":
        cut: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        extras, others = ({key: x[rows] for key, x in table.items()} for table in (self.extras, self.others))
        cut["images"] = self.images and self.images[rows]
        return dataclasses.replace(self, **cut, extras=extras, others=others)

    def checksum(self) -> int:
        total = hash(tuple(self.ids.shape))
        for x in (self.ids, self.positions, self.targets, self.padding, self.documents):
            if x is not None:
                odd = torch.arange(1, 2 * x.numel() + 1, 2, device="cpu")
                total = hash((total, int((x.flatten() * odd).sum())))
        scaling = [self.weights, self.values, *(self.extras[key] for key in sorted(self.extras))]
        total = hash((total, self.images.checksum())) if self.images else total
        others = (float(x.sum(dtype=torch.float64).nan_to_num()) for x in self.others.values())
        return hash((total, *others, *(sampled(x) for x in scaling if x is not None)))


@dataclass
class GivenBatch:
    """A data rank's batch, as the user passed it."""

    parts: list[CheckedBatch]  # one, unless it was a list
    listed: bool = False
    divisor: float | None = None  # the user's `tokens`
    fault: Exception | None = None  # why it could not be read, and is blank

    def checksum(self) -> int:
        return hash((*(rows.checksum() for rows in self.parts), -1 if self.divisor is None else self.divisor))


def blank(rows: int, length: int) -> CheckedBatch:
    """Rows that count for nothing, for a rank that must keep step with others."""
    ids = torch.zeros(rows, length, dtype=torch.long, device="cpu")
    return CheckedBatch(ids, ids, None, None, ids + IGNORED)


def read(batch: Any, spec: InputSpec) -> CheckedBatch:
    """Raises `ValueError` for a batch that is wrong in any way."""
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"A batch is a dict of tensors or a list of such dicts, not a {type(batch).__name__}."
        )
    for key in batch:
        if key not in spec.keys and not _collated(key, spec):
            raise ValueError(f"The batch has an unknown key {key!r}. {suggest(str(key), spec.keys)}")
    batch, visual = with_images.set_aside(batch, spec.vision) if spec.vision else (batch, {})
    ids, others = _images(batch, spec) if spec.task is Task.IMAGE else _tokens(batch, spec)
    shape, task = ids.shape, spec.task
    padding = _padding(batch.get("attention_mask"), shape, spec)
    marked = collated.document_starts(batch, shape, padding)
    positions, starts = _positions(batch.get("position_ids"), marked, shape, padding, spec)
    images = with_images.read(visual, spec.vision, ids, positions, starts, padding) if spec.vision else None
    labelled = shape[:1] if task.by_row else shape
    values = loss_fn = None
    if (labels := batch.get("labels")) is _UNLABELLED:  # A classifier's scores are found where labels count.
        labels = ids.new_full(labelled, 0 if spec.classifies else IGNORED)
        if spec.skips_padding and padding is not None and not task.by_row:
            labels.masked_fill_(padding, IGNORED)
    elif (
        labels is not None
        and spec.classifies
        and (loss_fn := loss_of(labels, task, spec.outputs, spec.config))
    ):
        values, labels = checked_values(labels, labelled, spec.outputs), ids.new_zeros(labelled)
        if not task.by_row:
            labels.masked_fill_(values.view(labelled) == IGNORED, IGNORED)
    elif labels is not None:
        labels = _integers(labels, "labels", labelled)
    elif task is Task.NEXT:
        labels = ids.masked_fill(~_follows(starts, padding), IGNORED)
        labels = labels.masked_fill(images.placeholders, IGNORED) if images else labels
    else:
        raise ValueError(f"The batch needs labels of the shape {tuple(labelled)}, each about {task.value}.")
    for key in (key for key in collated.COUNTING if batch.get(key) is not None):
        labels = labels.masked_fill(_shaped(batch[key], key, labelled).cpu() == 0, IGNORED)
    _within(labels[labels != IGNORED], "labels", spec.outputs, f", or {IGNORED} to ignore a token")
    weights = batch.get("loss_weights")
    if weights is not None and not _shaped(weights, "loss_weights", labelled).isfinite().all():
        raise ValueError("loss_weights holds a NaN or an infinity. Use finite weights.")
    extras, logit_extras = (
        {name: _shaped(x, f"{key}[{name!r}]", labelled, more=True) for name, x in table.items()}
        for key, table in tables_of(batch).items()
    )
    for name, x in extras.items() if task.shift else ():
        check_not_logits(name, x, labels, spec.outputs)

    def placed(x: Tensor, shift: int = task.shift) -> Tensor:
        x = x.detach()
        if task.by_row:
            return x[:, None].expand(*shape, *x.shape[1:])
        return x.roll(-shift, 1) if shift else x

    places = torch.arange(shape[1], device="cpu")
    predicts = places < shape[1] - task.shift
    if task.by_row:
        predicts = places == scoring_places(ids, padding, task, spec.config)
    return CheckedBatch(
        ids,
        positions,
        starts.cumsum(1) if starts[:, 1:].any() else None,
        padding,
        placed(labels).masked_fill(~predicts, IGNORED),
        None if weights is None else placed(weights),
        {key: placed(x) for key, x in extras.items()} | {k: placed(x, 0) for k, x in logit_extras.items()},
        others,
        batch.get("position_ids") is not None or marked is not None,
        task,
        values=None if values is None else placed(values),
        loss_fn=loss_fn,
        images=images,
    )


def _collated(key: str, spec: InputSpec) -> bool:
    """Some tokenizers make token types for a model that never reads them."""
    return spec.task is not Task.IMAGE and (
        key in collated.KEYS or (key == "token_type_ids" and spec.untyped)
    )


def check_detached(batch: Any, name: str = "The batch") -> None:
    """For a call with a backward pass, which gives gradients to the model's weights alone."""
    if isinstance(batch, Tensor) and batch.requires_grad:
        raise ValueError(f"{name} requires a gradient, which it would not get. Detach it.")
    for one in batch if isinstance(batch, list | tuple) else ():
        check_detached(one)
    for key, x in batch.items() if isinstance(batch, Mapping) else ():
        check_detached(x, f"The batch's {key}")


def _found(x: Any) -> str:
    return f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def _tokens(batch: Mapping[str, Any], spec: InputSpec) -> tuple[Tensor, dict[str, Tensor]]:
    ids, kinds = batch.get("input_ids"), batch.get("token_type_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.size(1) == 0:
        raise ValueError(f"The batch needs input_ids, a tensor of [rows, length], but has {_found(ids)}.")
    ids = words = _integers(ids, "input_ids", ids.shape)
    for token in spec.vision.tokens if spec.vision else ():  # A placeholder may lie past the vocabulary.
        words = words.masked_fill(ids == token, 0)
    _within(words, "input_ids", spec.inputs)
    if kinds is None or not spec.segments:
        return ids, {}
    kinds = _integers(kinds, "token_type_ids", ids.shape)
    return ids, {"token_type_ids": _within(kinds, "token_type_ids", spec.segments, what="token types")}


def _images(batch: Mapping[str, Any], spec: InputSpec) -> tuple[Tensor, dict[str, Tensor]]:
    """Ids stand for the patches."""
    x = batch.get("pixel_values")
    if not isinstance(x, Tensor) or x.shape[1:] != spec.image or not x.is_floating_point():
        wanted = ", ".join(map(str, spec.image))
        raise ValueError(f"The batch needs pixel_values, floats of [rows, {wanted}], but has {_found(x)}.")
    return torch.zeros(len(x), spec.patches, dtype=torch.long, device="cpu"), {"pixel_values": x.detach()}


def _shaped(x: Any, name: str, shape: torch.Size, more: bool = False) -> Tensor:
    if not isinstance(x, Tensor) or (x.shape[: len(shape)] if more else x.shape) != shape:
        found = f"has the shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        like = "shaped like input_ids" if len(shape) == 2 else "with an entry for each row"
        raise ValueError(f"{name} {found}. Use a tensor {like}, {tuple(shape)}.")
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


def _positions(
    given: Any, marked: Tensor | None, shape: torch.Size, padding: Tensor | None, spec: InputSpec
) -> tuple[Tensor, Tensor]:
    """Each token's position, and whether it starts a document, which a collator may have `marked`."""
    positions = counted = torch.arange(shape[1], device="cpu").expand(shape)
    if given is not None:
        one_for_all = isinstance(given, Tensor) and given.shape == (1, shape[1])
        positions = _integers(given.expand(shape) if one_for_all else given, "position_ids", shape)
    elif marked is not None and marked[:, 1:].any():
        positions = collated.positions_from(marked)
    if not spec.takes_positions and not torch.equal(positions, counted):
        raise ValueError("The model's forward takes no position_ids, so it cannot use these. Leave them out.")
    if spec.positions is not None:
        _within(positions, "position_ids", spec.positions, ": shorten the rows", "table of positions")
    starts = _starts(positions, padding)
    if marked is not None:  # Positions may run on from one document into the next.
        collated.check_same(starts := starts | marked, marked, "position_ids", "cu_seq_lens_q or seq_idx")
    if not spec.takes_documents and starts[:, 1:].any():
        raise ValueError(
            "The batch has packed documents, but the model's blocks mix tokens in a way that we cannot mask. "
            "Give each document a row, or attend with scaled_dot_product_attention and no attn_mask."
        )
    return positions, starts


def _starts(positions: Tensor, padding: Tensor | None) -> Tensor:
    """Padding starts no document. Positions may count it or skip it, and its own mean nothing."""
    if padding is None:
        return F.pad(positions.diff() != 1, (1, 0), value=True)
    places = torch.arange(positions.size(1), device="cpu").expand_as(positions)
    last_real = places.masked_fill(padding, -1).cummax(1).values[:, :-1]
    step = positions[:, 1:] - positions.gather(1, last_real.clamp(min=0))
    goes_on = padding[:, 1:] | (last_real < 0) | (step == 1) | (step == places[:, 1:] - last_real)
    return F.pad(~goes_on, (1, 0), value=True)


def _padding(mask: Any, shape: torch.Size, spec: InputSpec) -> Tensor | None:
    if mask is None:
        return None
    mask = _shaped(mask, "attention_mask", shape).cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask holds values other than 0 and 1. Mark documents with position_ids.")
    padding = mask == 0
    if not spec.takes_padding and (padding[:, :-1] & ~padding[:, 1:]).any():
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
