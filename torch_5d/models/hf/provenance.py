"""How a transformers model relates to the checkpoint that it was loaded from."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from torch_5d.config import quantisation
from torch_5d.config.overrides import flattened
from torch_5d.core import hf_compat
from torch_5d.models.hf import saved_layout


def loaded_from(model: Any) -> str:
    """The name given to `from_pretrained`. A model built from that name's config alone has none."""
    return str(model.name_or_path) if hf_compat.was_loaded(model) else ""


def is_text_part(model_type: Any, values: Mapping[str, Any]) -> bool:
    """Whether a model of this type is the language model inside the one that a config.json describes."""
    return isinstance(values.get("text_config"), dict) and values.get("model_type") != model_type


def is_same_model(model: Any, values: Mapping[str, Any]) -> bool:
    """As against the same body under another head, such as a classifier's."""
    import transformers

    named = (values.get("architectures") or [""])[0]
    if not quantisation.is_readable(values):
        return False
    if any(kind.__name__ == named for kind in type(model).__mro__):
        return True
    if is_text_part(model.config.model_type, values):
        return bool(model.can_generate())
    return not hasattr(transformers, named) and values.get("model_type") in (None, model.config.model_type)


def config_like(model: Any, values: Mapping[str, Any]) -> Any:
    """A config.json as the model's class of config reads it, or None if it cannot."""
    try:
        if is_text_part(model.config.model_type, values):
            whole = saved_layout.classes("", values["model_type"])[1]
            return saved_layout.config_of(whole, dict(values)).get_text_config()
        return saved_layout.config_of(type(model.config), dict(values)) if values else None
    except Exception:  # Each config class validates in its own way.
        return None


def digest(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(flattened(settings), sort_keys=True).encode()).hexdigest()[:16]


def vocabulary(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def depth(config: Any) -> int:
    return getattr(config.get_text_config(), "num_hidden_layers", 0)


def generation_changes(
    model: Any, stored: Mapping[str, Any] | None, config: Mapping[str, Any]
) -> dict[str, Any]:
    """What the user has set in the model's generation config. `stored` and `config` are the source's two."""
    from transformers import GenerationConfig

    if (current := getattr(model, "generation_config", None)) is None:
        return {}
    if stored is not None and loaded_from(model):
        firsts = [GenerationConfig.from_dict(dict(stored))]
    else:  # It was derived from the model's config, which may have been changed before that or since.
        configs = filter(None, (model.config, config_like(model, config)))
        firsts = [GenerationConfig.from_model_config(x) for x in configs]
    olds, new = [first.to_diff_dict() for first in firsts], current.to_diff_dict()
    # transformers adds the last two to a generation config that it derives.
    own = ("_", "transformers_version", "compile_config", "output_attentions", "output_hidden_states")
    keys = [key for key in olds[0] | new if not key.startswith(own)]
    return {key: new.get(key) for key in keys if all(old.get(key) != new.get(key) for old in olds)}
