"""An export's config.json and generation_config.json: the source's own text, unless something has changed."""

import json
from collections.abc import Mapping
from typing import Any

from torch_5d.config.repository import CONFIG, GENERATION
from torch_5d.core import hf_compat
from torch_5d.models.hf import provenance, saved_layout


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, default=str) + "\n"


def config_text(source: Mapping[str, Any], settings: Mapping[str, Any], text: str, dtype: str | None) -> str:
    """`settings` and `text` are the model's config. `dtype` is the export's, unless that is the source's."""
    values = json.loads(text)
    if CONFIG in source:
        theirs = json.loads(source[CONFIG])
        if provenance.digest(settings) == source["settings"]:
            text, values = source[CONFIG], theirs
        elif provenance.is_text_part(values.get("model_type"), theirs):
            values.pop("architectures", None)
            shared = {
                key: values[key]
                for key in ("tie_word_embeddings", "vocab_size")
                if key in theirs and key in values
            }
            values = theirs | shared | {"text_config": values}
        else:
            values |= {key: theirs[key] for key in ("architectures",) if theirs.get(key)}
        stated = theirs.get("dtype", theirs.get("torch_dtype"))
        if dtype or stated:
            values = _with_dtype(values, dtype or stated, values is not theirs or dtype is not None)
        if dtype and not values.keys() & {"dtype", "torch_dtype"}:
            values = values | {"dtype": dtype}
    if ids := source.get("token_ids"):
        values = _with_ids(values, ids)
        values |= {key: _with_ids(values[key], ids) for key in ("text_config",) if values.get(key)}
    return text if values == json.loads(text) else as_json(values)


def _with_dtype(values: Any, dtype: str, changes: bool) -> Any:
    if not (changes and isinstance(values, dict)):
        return values
    return {
        key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(x, dtype, True)
        for key, x in values.items()
    }


def _with_ids(values: dict[str, Any], ids: Mapping[str, int | None]) -> dict[str, Any]:
    """A list of stop tokens stays if the tokenizer's is among them."""
    return values | {key: x for key, x in ids.items() if x not in _listed(values.get(key))}


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def generation_text(
    source: Mapping[str, Any], settings: Mapping[str, Any] | None, changes: Mapping[str, Any]
) -> str | None:
    """`settings` are the model's own, of which the user made `changes`. None if there is to be no file."""
    stops = source.get("stop_ids", [])
    if GENERATION in source:
        text = source[GENERATION]
        values = {key: x for key, x in json.loads(text).items() if key not in changes}
        values |= {key: x for key, x in changes.items() if x is not None}
    elif settings is None or (
        CONFIG in source and not changes and set(stops) <= set(_listed(settings.get("eos_token_id")))
    ):
        return None
    else:
        text = saved_layout.generation_json(dict(settings))
        values = _with_ids(json.loads(text), source.get("token_ids", {}))
    known = [x for x in _listed(values.get("eos_token_id")) if x is not None]
    if "eos_token_id" not in changes and (new := [x for x in stops if x not in known]):
        values["eos_token_id"] = known + new
    if values == json.loads(text):
        return text
    values.pop(hf_compat.FROM_MODEL_CONFIG, None)  # Or it would be derived from config.json again.
    return as_json(values)
