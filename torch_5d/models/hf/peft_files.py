"""How PEFT initialises, names and stores its adapters."""

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torch_5d.core import hf_compat

WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+)(?=\.)")
_PREFIX = "base_model.model."


def is_peft(model: nn.Module) -> bool:
    return hf_compat.is_a(model, "PeftModel")


def base(model: Any) -> Any:
    """The model that PEFT has wrapped, or else `model`."""
    return model.get_base_model() if is_peft(model) else model


def base_name(model: Any, name: str) -> str | None:
    """What the base model's files call a tensor of `model`. None for an adapter's own."""
    if not is_peft(model):
        return name
    name = WRAPPERS.sub("", name.removeprefix(_PREFIX))
    own = (getattr(model.base_model, "prefix", "prompt_encoder"), "trainable_tokens_")
    return None if any(part.startswith(own) for part in name.split(".")) else name


def initialise(model: Any) -> None:
    """Comes last, since transformers takes LoRA's matrices for linear layers of its own."""
    for module in model.modules() if is_peft(model) else ():
        for adapter in module.r if hasattr(module, "reset_lora_parameters") else ():
            how = model.peft_config[adapter].init_lora_weights
            if how is False:  # PEFT then leaves both matrices as nn.Linear made them.
                for matrices in (module.lora_A, module.lora_B):
                    if adapter in matrices:
                        matrices[adapter].reset_parameters()
            else:
                module.reset_lora_parameters(adapter, how)


def copied_rows(model: Any) -> dict[str, tuple[str, list[int]]]:
    """The tensors of `trainable_token_indices`, each with the weight and the rows of it that it starts as."""
    return {
        f"{path}.{table}.{adapter}": (f"{path}.base_layer.weight", list(tokens))
        for path, layer in model.named_modules()
        if hf_compat.is_a(layer, "TrainableTokensLayer")
        for table in ("trainable_tokens_delta", "trainable_tokens_original")
        for adapter, tokens in layer.token_indices.items()
    }


def adapters(
    model: Any, forms: Mapping[str, tuple[torch.dtype, Sequence[int]]], resized: bool
) -> dict[str, Any]:
    """For each adapter, its adapter_config.json, and the model's name for each key of its file.

    If the vocabulary was `resized`, the base model's files lack the new rows, so each adapter has them.
    """
    from peft import get_peft_model_state_dict

    state = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (dtype, shape) in forms.items()}
    names, found = {id(x): name for name, x in state.items()}, {}
    merged = {name for module in model.modules() for name in vars(module).get("merged_adapters", ())}
    for adapter in model.peft_config:
        chosen = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=False)
        keys = {key: names.get(id(x)) for key, x in chosen.items()}
        # PEFT asks these modules for their keys, and those of another stage have none.
        infix = f".modules_to_save.{adapter}."
        keys |= {name.replace(infix, "."): name for name in state if infix in name}
        keys |= {name: name for name in (_vocabulary(model, state) if resized else ())}
        state_now = {"active": adapter in model.active_adapters, "merged": adapter in merged}
        found[adapter] = {"config": _config(model, adapter), "tensors": keys, **state_now}
    return found


def _vocabulary(model: Any, names: Iterable[str]) -> list[str]:
    """The base model's embedding and head, unless `modules_to_save` has put a copy in their place."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = tuple(f"{path}." for path, x in model.named_modules() if any(x is end for end in ends))
    replaced = re.compile(r"\.(modules_to_save|original_module)\.")
    return [x for x in names if x.startswith(paths) and base_name(model, x) and not replaced.search(x)]


def _config(model: Any, adapter: str) -> dict[str, Any]:
    config, wrapped = copy.copy(model.peft_config[adapter]), base(model)
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or vars(wrapped).get("name_or_path") or None
    )
    settings = json.loads(
        json.dumps(config.to_dict(), default=lambda x: sorted(x) if type(x) is set else str(x))
    )
    if config.task_type is None:
        kind = type(wrapped)
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return settings
