"""How transformers initialises, ties and names its tensors."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.models.hf import mtp, structure
from torch_5d.models.hf.families import is_transformers

T = TypeVar("T")


def _outermost(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The transformers models in `module`, which may be the user's own wrapper."""
    if is_transformers(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{prefix}{name}.")


def tied_followers(model: nn.Module) -> set[str]:
    """The names whose own tensors transformers drops when it ties them to others."""
    return {prefix + name for prefix, part in _outermost(model) for name in ties(part)}


def ties(model: Any) -> dict[str, str]:
    """For each name that a transformers model ties to another, that other."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def is_initialised(module: nn.Module) -> bool:
    return hf_compat.INITIALISED in vars(module)


def initialise(model: nn.Module) -> None:
    """Runs transformers' initialisers, even on modules that they have already seen."""
    for _, part in _outermost(model):
        for module in part.modules():
            vars(module).pop(hf_compat.INITIALISED, None)
        if isinstance(getattr(part, mtp.NAME, None), mtp.MultiTokenPrediction):
            mtp.initialise(part)
        part.initialize_weights()


def convert(model: Any, stored: dict[str, T], state: dict[str, Any]) -> dict[str, T]:
    """Renames, merges and splits stored tensors into those of `state`, as `from_pretrained` does.

    The values need only act like tensors in the operations that the mapping uses.
    """
    loading = hf_compat.model_loading()
    renamings, converters = _mapping(model)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = model.base_model_prefix

    converted: dict[str, T] = {}
    pending: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 10 comes after expert 9
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            converted[key] = stored[key]
        elif pattern is None:
            converted[name] = stored[key]
        else:
            if name not in pending:
                pending[name] = deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, stored[key])
    for name, converter in pending.items():
        converted |= _run(converter, name, model)
    return converted


def unused_keys(model: Any, keys: Iterable[str], state: dict[str, Any]) -> list[str]:
    """The stored `keys` of which `convert` makes nothing in `state`."""
    loading = hf_compat.model_loading()
    renamings, converters = _mapping(model)
    prefix = model.base_model_prefix
    names = {key: loading.rename_source_key(key, renamings, converters, prefix, state)[0] for key in keys}
    return sorted(key for key, name in names.items() if name not in state and key not in state)


def _mapping(model: Any) -> tuple[list[Any], list[Any]]:
    loading = hf_compat.model_loading()
    mapping = hf_compat.conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    return renamings, [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]


def vocabulary_weights(model: Any) -> list[nn.Parameter]:
    """Those with a row for each token."""
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [weight for module in ends for weight in module.parameters()]


def classifier_modules(model: Any) -> set[str]:
    """Those beside a classifier's base model, which a language model's checkpoint lacks."""
    kind = structure.head_of(x.__name__ for x in type(model).__mro__) if is_transformers(model) else None
    if kind is None or not kind.endswith("Classification"):
        return set()
    return {name for name, module in model.named_children() if module is not model.base_model}


def _run(converter: Any, name: str, model: Any) -> dict[str, Any]:
    try:
        results = converter.convert(name, model=model, config=model.config)
    except ValueError as error:
        raise PlanError(
            f"The stored parts of {name} do not fit together: {error}. Check that the checkpoint is complete."
        ) from error
    except (AttributeError, TypeError, RuntimeError) as error:
        steps = ", ".join(type(operation).__name__ for operation in converter.operations)
        raise PlanError(
            f"{name} is stored in a layout that cannot be read by slices ({steps}). Load it once with "
            "from_pretrained, and write it with save_pretrained(folder, save_original_format=False)."
        ) from error
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def may_be_missing(model: nn.Module, name: str) -> bool:
    patterns = hf_compat.optional_keys(model)
    return any(re.search(pattern, name) for pattern in patterns)


def unexpected(model: Any, keys: list[str]) -> list[str]:
    """The unused `keys` that `from_pretrained` would report."""
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
    if is_transformers(model):
        hf_compat.drop_ignored_keys(model, report)
    return [key for key in keys if key in report.unexpected_keys]
