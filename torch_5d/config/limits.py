"""Refuses a config that transformers would take minutes, or all memory, to build."""

import re
from collections.abc import Mapping
from typing import Any

from torch_5d.core.errors import PlanError

MAX_LAYERS = 4096
# The most that a setting may be, by the first pattern that matches. Each of a count becomes a Python object.
_LIMITS = {
    r"(\w+_)?(layers|blocks)|(n|num)_(\w+_)?(layer|block)|depth": MAX_LAYERS,
    r"(\w+_)?experts|(\w+_)?heads?|num_codebooks": 2**16,
    r"num_labels": 2**20,
    r"\w*hidden_size|\w*intermediate_size|\w*head_dim|n_embd|n_inner|d_model|vocab_size": 2**24,
}
# What configs call the number of layers of multi-token prediction.
MTP_DEPTHS = "num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers"


def check_sizes(values: Mapping[str, Any], prefix: str = "") -> None:
    """`values` are those of a config.json, with the configs of its parts."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            check_sizes(value, f"{prefix}{key}.")
        elif type(value) is int and value > MAX_LAYERS:
            limit = next((n for pattern, n in _LIMITS.items() if re.fullmatch(pattern, str(key))), value)
            if value > limit:
                raise PlanError(f"The config has {prefix}{key}={value:,}, and the limit is {limit:,}.")
