"""The loss of the plain model, written with none of the library's own handling of batches."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.errors import PlanError
from torch_5d.models.adapter import ModelAdapter
from torch_5d.models.hf import families, lora, structure
from torch_5d.models.verify import own_loss
from torch_5d.models.vision.media import is_pixels
from torch_5d.models.vision.spec import method
from torch_5d.runtime.batch import IGNORED
from torch_5d.tensor.loss import LossFn
from torch_5d.testing import images

_SAME = 1e-4  # as in the invariant
_OURS = ("labels", "loss_weights", "extras", "logit_extras")


def core(model: nn.Module) -> Any:
    """The model inside PEFT's wrapper."""
    return lora.core(model)[1]


def is_causal(model: nn.Module) -> bool:
    """Whether its labels are those of the next token."""
    inner = core(model)
    return not (
        families.is_transformers(inner) and structure.head_of(x.__name__ for x in type(inner).__mro__)
    )


def use_plainest_kernels(model: nn.Module) -> None:
    """transformers' sdpa cannot cap scores, and its grouped experts take no odd width."""
    if families.is_transformers(inner := core(model)):
        inner.set_attn_implementation("eager")
        inner.set_experts_implementation("eager")


def loss(model: nn.Module, batch: Any, loss_fn: LossFn | None) -> Tensor:
    """The sum over the counted labels of a batch, or of a list of them, divided by their number."""
    losses, each = [], _next_tokens if is_causal(model) else _own_labels
    for one in batch if isinstance(batch, list | tuple) else [batch]:
        for logits, targets, weights, extras in each(model, one):
            if len(targets):
                own = _cross_entropy if is_causal(model) else partial(_classifier_loss, core(model).config)
                losses.append((loss_fn or own)(logits.float(), targets, **extras) * weights)
    if not losses:
        raise PlanError("The batch has no label that counts, so there is no gradient to compare.")
    return torch.cat(losses).mean()


def check_own_loss(model: nn.Module, batch: Any) -> None:
    """Refuses a model whose own `.loss` or its gradients are not those of `loss`, which stands for it."""
    inner, batch = core(model), batch[0] if isinstance(batch, list | tuple) else batch
    arguments = list(inspect.signature(inner.forward).parameters)
    if (name := own_loss.label_argument(inner, arguments)) is None:
        return
    if is_causal(model):
        ids, options = batch["input_ids"], {"use_cache": False} if families.is_transformers(inner) else {}
        batch = {"input_ids": ids, "labels": ids}
        runs = [partial(model, ids, **{name: ids}, **options)]
        # Some models want their labels shifted already, in transformers too.
        runs += [partial(model, ids[:, :-1].contiguous(), **{name: ids[:, 1:].contiguous()}, **options)]
    else:
        batch = {key: x for key, x in batch.items() if key not in _OURS[1:]}
        runs = [partial(model, **batch)]
    right, losses = loss(model, batch, None), []
    expected = _gradient(model, right)
    for run in runs:
        if (own := own_loss.loss_in(run())) is None:
            return
        losses.append(own := own.sum())
        pairs = (own, right), (_gradient(model, own), expected)
        if all((a - b).norm() <= _SAME * b.norm() for a, b in pairs):
            return
    raise PlanError(
        f"The own loss of {type(inner).__name__} is {losses[0].item():.6g}, and the cross-entropy that "
        f"a parallel model has is {right.item():.6g}: they or their gradients differ. {own_loss.WAY_OUT}"
    )


def _gradient(model: nn.Module, loss: Tensor) -> Tensor:
    trained = [x for x in model.parameters() if x.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained, materialize_grads=True)])


def _cross_entropy(logits: Tensor, targets: Tensor, **_: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def _classifier_loss(config: Any, logits: Tensor, targets: Tensor, **_: Tensor) -> Tensor:
    if targets.numel() != logits.numel():
        return _cross_entropy(logits, targets)
    regresses = config.problem_type == "regression" or (logits.size(1) == 1 and not config.problem_type)
    each = F.mse_loss if regresses else F.binary_cross_entropy_with_logits
    return each(logits, targets.view_as(logits).float(), reduction="none").mean(1)


def _counted(logits: Tensor, labels: Tensor, about: Mapping[str, Any]) -> tuple[Any, ...]:
    counted = labels != IGNORED
    if labels.is_floating_point() and logits.ndim == 2:  # A row's numbers always count.
        counted = torch.ones(len(labels), dtype=torch.bool)
    weights = about.get("loss_weights")
    extras = {name: x[counted] for key in _OURS[2:] for name, x in (about.get(key) or {}).items()}
    return logits[counted], labels[counted], 1.0 if weights is None else weights[counted], extras


def _own_labels(model: nn.Module, batch: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    dtype = next(model.parameters()).dtype
    inputs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in batch.items() if k not in _OURS}
    yield _counted(ModelAdapter.logits(model(**inputs)), batch["labels"], batch)


def _next_tokens(model: nn.Module, batch: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Each document is run alone: most models would let the documents of a row see each other."""
    ids, takes = batch["input_ids"], inspect.signature(core(model).forward).parameters
    real = torch.ones_like(ids) if batch.get("attention_mask") is None else batch["attention_mask"].long()
    positions = batch.get("position_ids")
    positions = (torch.arange(ids.size(1)) if positions is None else positions).expand_as(ids)
    starts = torch.tensor([_starts(*row) for row in zip(positions.tolist(), real.tolist(), strict=True)])
    given = {"position_ids": positions} if batch.get("position_ids") is not None else {}
    if "attention_mask" in takes:
        given["attention_mask"] = real
    elif (after_padding := F.pad(real.diff() > 0, (1, 0)) & ~starts).any():
        if "position_ids" not in takes or (real.cumsum(1)[after_padding] > 1).any():
            raise PlanError("The plain model cannot skip this batch's padding. Pad on the right.")
        starts, given["position_ids"] = starts | after_padding, positions
    options = {"use_cache": False} if "use_cache" in takes or families.is_transformers(core(model)) else {}

    labels, pictured = batch.get("labels"), images.has_images(batch)
    given |= {key: x for key, x in batch.items() if key.endswith("token_type_ids") and x is not None}
    if pictured and method(core(model), "get_rope_index"):  # It finds a document's positions itself.
        given.pop("position_ids", None)
    for row, place in _documents(starts):
        inputs = {key: x[row, place] for key, x in given.items() if key in takes}
        if pictured:
            chosen, dtype = torch.zeros_like(starts), method(model, "get_input_embeddings")().weight.dtype
            chosen[row, place] = True
            for key, x in images.inputs_of(core(model), batch, chosen).items():
                inputs[key] = x.to(dtype) if is_pixels(key) else x
        logits = ModelAdapter.logits(model(ids[row, place], **inputs, **options))
        following = (place + 1).clamp(max=ids.size(1) - 1)
        if labels is None:
            counts = real[row, following].bool() & (real[row, place].cumsum(1) > 0) & ~starts[row, following]
            if pictured:
                counts &= ~images.placeholders(core(model), ids[row, following])
            targets = ids[row, following].masked_fill(~counts, IGNORED)
        else:
            targets = labels[row, following]
        targets = targets.long().masked_fill(following == place, IGNORED)
        about = _at({key: batch.get(key) for key in _OURS[1:3]}, row, following)
        yield _counted(logits, targets, about | _at({key: batch.get(key) for key in _OURS[3:]}, row, place))


def _starts(positions: list[int], real: list[int]) -> list[bool]:
    """A real token goes on from the last real one if its position counts or skips the padding between."""
    starts = [True] + [False] * (len(positions) - 1)
    for last, place in pairwise(place for place, is_real in enumerate(real) if is_real):
        starts[place] = positions[place] - positions[last] not in (1, place - last)
    return starts


def _at(x: Any, row: Tensor, place: Tensor) -> Any:
    if isinstance(x, Mapping):
        return {key: _at(value, row, place) for key, value in x.items()}
    return None if x is None else x[row, place]


def _documents(starts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows [documents, 1] and places [documents, length], for the documents of each length."""
    found = defaultdict(list)
    for row, marks in enumerate(starts):
        edges = [*marks.nonzero().flatten().tolist(), len(marks)]
        for start, stop in pairwise(edges):
            found[stop - start].append((row, start))
    for length, corners in found.items():
        rows, firsts = torch.tensor(corners).unbind(1)
        yield rows[:, None], firsts[:, None] + torch.arange(length)
