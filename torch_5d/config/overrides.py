"""A transformers config from stored values and those that a user typed over them, and how two differ."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch_5d.config.limits import check_sizes
from torch_5d.core.errors import PlanError, one_line, suggest

Values = dict[str, Any]

# Where a config came from and how it is stored.
INCIDENTAL = r"_.*|transformers_version|architectures|(torch_)?dtype"
# Those and the settings under which the same weights still compute the same function.
HARMLESS = (
    rf"{INCIDENTAL}|(bos|eos|pad)_token_id|use_cache|initializer_range|\w*dropout\w*|\w+_pdrop|auto_map"
    r"|max_position_embeddings|router_aux_loss_coef|output_router_logits|pretraining_tp"
)
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
_SURVIVES_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def config_from(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> Any:
    """`typed` lies over `stored`, and only its keys are checked for spelling."""
    check_sizes(stored)
    check_sizes(typed)
    from transformers import CONFIG_MAPPING, AutoConfig

    values, ours = copy.deepcopy(dict(stored)), copy.deepcopy(dict(typed))
    model_type = str(ours.pop("model_type", values.pop("model_type", ""))).lower()
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, CONFIG_MAPPING.keys())
        hint = hint if len(hint) < 80 else "Use the model_type of a config.json, such as 'llama'."
        raise PlanError(f"transformers has no model_type {model_type!r}. {hint}")
    try:
        stock = AutoConfig.for_model(model_type, **copy.deepcopy(values))
        return AutoConfig.for_model(model_type, **_laid_over(values, stock, ours)) if ours else stock
    except PlanError:
        raise
    except Exception as error:  # Each config class validates in its own way.
        raise PlanError(f"The model's config is not valid: {one_line(error)}") from None


def _known(config: Any) -> list[str]:
    rope = _ROPE if hasattr(config, "rope_parameters") else ()
    # Many read head_dim, and do not declare it.
    return [*config.to_dict(), *config.attribute_map, *rope, "head_dim"]


def _laid_over(stored: Values, stock: Any, typed: Values, prefix: str = "") -> Values:
    """`stock` is the config of `stored`. A key of the text model may be typed without `text_config.`."""
    values, known = dict(stored), _known(stock)
    if (text := getattr(stock, "text_config", None)) is not None:
        for key in [key for key in typed if key in _known(text) and (key not in known or key == "head_dim")]:
            typed.setdefault("text_config", {})[key] = typed.pop(key)
        if "vocab_size" in typed:  # Some configs have it twice.
            typed.setdefault("text_config", {}).setdefault("vocab_size", typed["vocab_size"])
    for key, value in typed.items():
        # transformers would keep a misspelt key, and build the default in its place.
        if key not in known:
            close = suggest(key, known + (_known(text) if text else []))
            raise PlanError(f"Unknown key 'torch_5d.config.{prefix}{key}'. {close}")
        key = stock.attribute_map.get(key, key)
        part: Any = getattr(stock, key, None)
        if isinstance(value, dict) and hasattr(part, "attribute_map"):
            own = {"model_type": part.model_type} if part.model_type else {}
            same = value.get("model_type", part.model_type) == part.model_type
            value = _laid_over(stored.get(key) or own, part, value, f"{prefix}{key}.") if same else value
        values = {k: x for k, x in values.items() if stock.attribute_map.get(k) != key} | {key: value}
    if hasattr(stock, "rope_parameters") and typed.keys() & set(_ROPE):
        rope = _rope(stock, typed, scales=bool(stored))
        values = {key: x for key, x in values.items() if key not in _ROPE} | {"rope_parameters": rope}
    return values


def _rope(stock: Any, typed: Values, scales: bool) -> Values:
    """In whichever spelling each was written. If it `scales`, `stock` is a model that is being stretched."""
    rope = copy.deepcopy(stock.rope_parameters or {})
    new = {"rope_theta": typed["rope_theta"]} if "rope_theta" in typed else {}
    new |= {**(typed.get("rope_scaling") or {}), **(typed.get("rope_parameters") or {})}
    length = getattr(stock, "max_position_embeddings", None) if scales else None
    if not any(isinstance(x, dict) for x in rope.values()):
        return _rescaled(rope, new, length)
    # One table for each type of layer. As in transformers, plain settings are for full attention.
    by_type = {key: new.pop(key) for key, x in list(new.items()) if isinstance(x, dict)}
    if new and "full_attention" not in rope:
        raise PlanError(
            f"This model has rope_parameters for each of {', '.join(rope)}. Name the one to change."
        )
    if new:
        by_type["full_attention"] = new | by_type.get("full_attention", {})
    return rope | {kind: _rescaled(rope.get(kind) or {}, x, length) for kind, x in by_type.items()}


def _rescaled(old: Values, new: Values, length: int | None) -> Values:
    kind = new.get("rope_type", new.get("type", old.get("rope_type")))
    if kind == old.get("rope_type"):
        return old | new
    kept = {key: x for key, x in old.items() if key in _SURVIVES_SCALING}
    if length and kind in ("yarn", "llama3", "longrope"):
        kept["original_max_position_embeddings"] = length
    return kept | new | {"rope_type": kind}


def flattened(values: Mapping[str, Any], without: str = INCIDENTAL) -> Values:
    """Each setting by its dotted name, as JSON has it, less those that the pattern matches."""

    def leaves(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if isinstance(value, Mapping) and not re.fullmatch(without, str(key)):
                yield from leaves(value, f"{prefix}{key}.")
            elif not re.fullmatch(without, str(key)):
                yield f"{prefix}{key}", value

    return json.loads(json.dumps(dict(leaves(values, "")), default=str))


def contradiction(ours: Any, theirs: Any) -> tuple[str, Any, Any] | None:
    """The first setting that would make `theirs`' weights compute something else, and both its values."""
    if ours.model_type != theirs.model_type:
        ours, theirs = ours.get_text_config(), theirs.get_text_config()
    a, b = (flattened(config.to_dict(), HARMLESS) for config in (ours, theirs))
    # A stored config often has keys that nothing reads.
    keys = ["model_type", *sorted(a.keys() & b.keys()), *(key for key in a | b if "rope_parameters." in key)]
    keys += ["head_dim"] * (b.get("head_dim") is not None and _head_dim(ours) != b["head_dim"])
    return next(
        ((k, a.get(k), b.get(k)) for k in keys if a.get(k) != b.get(k) and not k.endswith(".type")), None
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
