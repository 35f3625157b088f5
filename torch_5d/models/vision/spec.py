"""How a model takes images, as `trial` has found it."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_5d.core import hf_compat

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
SOUND = re.compile("audio|sound|speech")
ROTARY_AXES = 3  # time, height and width


def is_about_video(key: str) -> bool:
    return "video" in key or "second" in key


def arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]


def method(model: Any, name: str) -> Any:
    return getattr(model.base_model, name, None) or getattr(model, name, None)


@dataclass
class Modality:
    """Images or videos. The tower gives each of their placeholder tokens a feature."""

    name: str
    token: int
    encode: Callable[..., Any]  # the model's own method, which runs the tower and the projector
    keys: list[str]  # of a batch
    width: int
    levels: int = 0  # further features of a token, which are added between blocks (deep stack)
    listed: bool = True  # whether the forward takes features as a list with an entry for each image
    fault: str | None = None  # why they are refused

    def encoded(self, features: Tensor) -> Any:
        """[tokens, (1 + levels) x width], as the forward takes the tower's output."""
        first, *deep = ([x] if self.listed else x[None] for x in features.split(self.width, 1))
        output = hf_compat.tower_output(last_hidden_state=features, pooler_output=first)
        output.deepstack_features = deep or None
        return output


@dataclass
class SpanRule:
    """Which tokens see each other both ways: runs of these `types` under the batch's `key`."""

    key: str
    types: tuple[int, ...]
    joined: bool  # whether all such runs of a row see each other too
    modes: dict[int, str]  # "windowed" or "whole", for each block that does not stay causal


@dataclass
class Vision:
    modalities: list[Modality]
    tower: set[str]  # the weights that only images reach
    rotary: Callable[..., Any] | None  # the model's own method for several rows of positions (M-RoPE)
    spans: SpanRule | None = None
    deep: dict[int, int] = field(default_factory=dict)  # the level that is added to each block's result

    @property
    def keys(self) -> tuple[str, ...]:
        return (*dict.fromkeys(key for modality in self.modalities for key in modality.keys), *TOKEN_TYPES)

    @property
    def tokens(self) -> list[int]:
        return [modality.token for modality in self.modalities if not modality.fault]
