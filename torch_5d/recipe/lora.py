"""`[torch_5d.lora]`, whose keys are the arguments of PEFT's `LoraConfig`."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torch_5d.config.overrides import one_line
from torch_5d.core.errors import suggest
from torch_5d.recipe.errors import InputError

_TABLE = "torch_5d.lora"
_NAME_LISTS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
# These say where an adapter came from or how it is trained, and not what its weights mean.
_INCIDENTAL = ("peft_version", "base_model_name_or_path", "revision", "task_type", "lora_dropout")
# Their values refer to the full model's depth or vocabulary.
_SIZED = ("layers_to_transform", "layers_pattern", "trainable_token_indices")


def config_of(values: Mapping[str, Any]) -> Any:
    from peft import LoraConfig

    defaults = {field.name: field.default for field in dataclasses.fields(LoraConfig)}
    arguments: dict[str, Any] = {"task_type": "CAUSAL_LM"}
    for name, value in values.items():
        if name not in defaults:
            usual = {"rank": "r", "lora_rank": "r", "lora_r": "r"}.get(name, f"lora_{name}")
            hint = f"Did you mean {usual!r}?" if usual in defaults else suggest(name, defaults)
            raise InputError(f"Unknown key '{_TABLE}.{name}'. {hint}")
        _check(name, value, defaults[name])
        # PEFT would match a lone name against each module's whole path.
        is_name = name in _NAME_LISTS and isinstance(value, str) and re.fullmatch(r"\w+", value)
        arguments[name] = [value] if is_name else value
    try:
        return LoraConfig(**arguments)
    except Exception as error:  # It validates in its own way.
        raise InputError(f"[{_TABLE}] is not valid: {one_line(error)}") from None


def _check(name: str, value: Any, default: Any) -> None:
    key = f"{_TABLE}.{name} = {value!r:.60}"
    if name == "init_lora_weights":
        reads_base = value not in (True, False, "gaussian")
    else:
        reads_base = name in ("use_dora", "layer_replication") and value
        if type(default) is bool and type(value) is not bool:
            raise InputError(f"{key} must be true or false.")
        if type(default) in (int, float) and not (type(value) in (int, float) and 0 <= value < 2**31):
            raise InputError(f"{key} must be a number from 0.")
    if reads_base:
        raise InputError(
            f"{key} needs the whole base model in one process, and a recipe's ranks load only their shards. "
            "Leave it out, or build the PEFT model in a script and pass it to parallelize."
        )
    if name == "task_type" and value != "CAUSAL_LM":
        raise InputError(f"{key}, and a recipe trains a causal language model. Leave it out.")


def with_adapter(model: nn.Module, values: Mapping[str, Any], shrunk: bool) -> Any:
    from peft import get_peft_model

    config = config_of({name: x for name, x in values.items() if not (shrunk and name in _SIZED)})
    try:
        with torch.device(next(model.parameters()).device), torch.random.fork_rng([]):
            return get_peft_model(model, config)
    except Exception as error:  # Each kind of layer fails in its own way.
        linear = (name for name, x in model.named_modules() if isinstance(x, nn.Linear))
        layers = (name.rpartition(".")[2] for name in linear if "." in name)  # Not the head.
        raise InputError(
            f"[{_TABLE}] does not suit this model: {one_line(error).rstrip('.')}. For target_modules, use "
            f"'all-linear' or some of: {', '.join(dict.fromkeys(layers))}."
        ) from None


def identity_of(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """As JSON values, with PEFT's defaults filled in. Empty without LoRA."""
    if values is None:
        return {}
    settings = {name: x for name, x in config_of(values).to_dict().items() if name not in _INCIDENTAL}
    return json.loads(json.dumps(settings, default=lambda x: sorted(x) if isinstance(x, set) else str(x)))
