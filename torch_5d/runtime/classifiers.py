"""What transformers' classifiers do around their head: which token scores a row, and what the loss is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.models.hf.structure import Task, last_tokens
from torch_5d.tensor.loss import LossFn


def squared_error(logits: Tensor, values: Tensor, **_: Tensor) -> Tensor:
    return (logits - values.view_as(logits).to(logits.dtype)).square().mean(1)


def binary_cross_entropy(logits: Tensor, values: Tensor, **_: Tensor) -> Tensor:
    values = values.view_as(logits).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, values, reduction="none").mean(1)


def loss_of(labels: Any, task: Task, outputs: int, config: Any) -> LossFn | None:
    """A classifier's loss for these labels, as transformers picks it. None if they are class numbers."""
    floats = isinstance(labels, Tensor) and labels.is_floating_point()
    if (problem := getattr(config, "problem_type", None)) and task.by_row:
        return {"regression": squared_error, "multi_label_classification": binary_cross_entropy}.get(problem)
    if outputs == 1:
        return squared_error
    several = floats and task.by_row and labels.ndim > 1
    return binary_cross_entropy if several else None


def checked_values(labels: Any, shape: torch.Size, outputs: int) -> Tensor:
    """Labels that are a number for each of the head's outputs."""
    wanted = [(*shape, outputs), *[tuple(shape)] * (outputs == 1)]
    if not isinstance(labels, Tensor) or tuple(labels.shape) not in wanted or labels.is_complex():
        found = f"has the shape {tuple(labels.shape)}" if isinstance(labels, Tensor) else "is no tensor"
        raise ValueError(
            f"labels {found}. The model's loss takes a number for each of its {outputs} outputs: use the "
            f"shape {wanted[-1]}."
        )
    if not labels.isfinite().all():
        raise ValueError("labels holds a NaN or an infinity. Leave that row out, or give it a weight of 0.")
    return labels.detach().cpu()


def scoring_places(ids: Tensor, padding: Tensor | None, task: Task, config: Any) -> Tensor:
    """[rows, 1]: the token whose hidden state the head takes for each row."""
    if task is not Task.LAST:
        return ids.new_zeros(len(ids), 1)
    pad = config.get_text_config().pad_token_id
    places = last_tokens(
        ~padding if pad is None and padding is not None else ids != (-1 if pad is None else pad)
    )
    if padding is not None and len(rows := (padding.gather(1, places)[:, 0] & ~padding.all(1)).nonzero()):
        row = int(rows[0])
        raise ValueError(
            f"Row {row} would be scored at the token {int(ids[row, places[row]])}, which attention_mask "
            f"hides: the model takes the last token that is not its config's pad_token_id={pad}. Set "
            "model.config.pad_token_id to the one that pads the batch."
        )
    return places
