"""How attention modules in transformers count their heads."""

import re
from typing import Any, NamedTuple

from torch import nn

_HEADS = re.compile(r"(num|n)_(attention_)?heads?")
_KV_HEADS = re.compile(r"(num|n)_(key_value|kv)_heads")
_GROUPS = re.compile(r"num_key_value_groups|n_rep")
_WIDTHS = re.compile(
    r"split_size|all_head_size|embed_dim|hidden_size|d_model(_size)?|(q|query)_(size|dim)|dim"
)
_KV_WIDTHS = re.compile(r"(kv|k|v|key_value)_(size|dim)")


class Heads(NamedTuple):
    query: int
    kv: int

    @property
    def keywords(self) -> dict[str, Any]:
        return {"heads": self.query, "kv_heads": self.kv}


def _count(pattern: re.Pattern[str], *holders: Any) -> int | None:
    tables = (vars(holder) for holder in holders if holder is not None)
    return next(
        (x for t in tables for key, x in t.items() if pattern.fullmatch(key) and type(x) is int), None
    )


def stated_heads(module: nn.Module, config: Any) -> Heads | None:
    query = _count(_HEADS, module, config)
    kv = _count(_KV_HEADS, module, config) or query
    return Heads(query, kv) if query and kv and query % kv == 0 else None


class _Config:
    """A module's config, with a rank's head counts."""

    def __init__(self, config: Any, heads: int, kv_heads: int) -> None:
        self.whole_config, self.num_attention_heads, self.num_key_value_heads = config, heads, kv_heads

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("whole_config"), name)


def attributes(
    module: nn.Module, whole: Heads, heads: int, kv_heads: int, width: int | None
) -> dict[str, Any]:
    """With the `width` of all heads, widths are a rank's too, and so are the counts in the config."""
    found: dict[str, Any] = {}
    for key, value in vars(module).items():
        if type(value) is int:
            rules = [(_HEADS, heads), (_KV_HEADS, kv_heads), (_GROUPS, heads // kv_heads)]
            rules += [(_WIDTHS, value * heads // whole.query)] * (value == width)
            rules += [(_KV_WIDTHS, value * kv_heads // whole.kv)] * bool(width)
            found.update((key, own) for pattern, own in rules if pattern.fullmatch(key))
    if width and "config" in vars(module):
        found["config"] = _Config(module.config, heads, kv_heads)
    return found
