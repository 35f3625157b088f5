"""Gives a model from transformers the module for multi-token prediction, which transformers leaves out."""

import math
from typing import Any

import torch

from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.names import named_tensors
from torch_5d.core.shard_spec import corner
from torch_5d.models.hf import mtp, structure, tensor_names
from torch_5d.weights import loaded_from, pretrained


@torch.no_grad()
def add_mtp(model: Any, weight: float = 0.3, *, depth: int | None = None) -> Any:
    """Adds `model.mtp`, whose loss a parallel model trains with this `weight`, and returns the model.

    It predicts `depth` further tokens: by default as many as the config says, or one. Its weights come from
    the files that the model's come from, if they are there, and else from the model's initialiser.
    """
    if not tensor_names.is_transformers(model) or structure.task(model) is not structure.Task.NEXT:
        raise PlanError(
            f"add_mtp takes a causal language model from transformers, not a {type(model).__name__}. Call it "
            "before get_peft_model and parallelize. For a model of your own, write an AuxiliaryLoss."
        )
    if hasattr(model, mtp.NAME) or "consumed_by_parallelize" in vars(model):
        raise PlanError("The model has an mtp module or is parallel already. Call add_mtp once, and before.")
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise PlanError(f"add_mtp cannot take weight={weight!r}. Use a number from 0, such as 0.3.")
    depth = (mtp.stated_depth(model.config) or 1) if depth is None else depth
    if type(depth) is not int or not 1 <= depth <= 64:
        raise PlanError(f"add_mtp cannot take depth={depth!r}. Use a whole number from 1 to 64.")
    module = mtp.MultiTokenPrediction(model, weight, depth)
    # Looked for first, since it compares the model with its files.
    real = not next(module.parameters()).is_meta
    stored = dict(loaded_from.find(model)[0]) if real else {}
    model.add_module(mtp.NAME, module)
    try:
        if real:
            _fill(model, stored)
    except PlanError:
        delattr(model, mtp.NAME)
        raise
    mtp.state_depth(model, depth)
    return model


def _fill(model: Any, stored: dict[str, Any]) -> None:
    module = getattr(model, mtp.NAME)
    tensors = {f"{mtp.NAME}.{name}": x for name, x in named_tensors(module).items()}
    for x in tensors.values():
        vars(x).pop(hf_compat.INITIALISED, None)
    mtp.initialise(model)
    if stored:
        wanted = [(x, [name]) for name, x in tensors.items()]
        for name, found in pretrained.match(model, wanted, stored, model.name_or_path, grows=False).items():
            found.fill(corner(found.shape), tensors[name])
