"""Learns how a model from transformers takes images, and refuses what a stage could not repeat.

transformers lets a forward take the tower's output in place of pixels, as `mm_encoder_outputs`. So the
trials need no image: they run the forward around stubs, with random features, and compare what the blocks
get with what they get for text. A model that fails still trains on text.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, patched
from torch_5d.core.segments import ENTRY
from torch_5d.models.adapter import Inputs
from torch_5d.models.hf import lora
from torch_5d.models.hf.adapter import OURS, MaskRule
from torch_5d.models.hf.structure import Task
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace.forward_trace import Setting
from torch_5d.models.trace.stubs import Arguments, Enough, close, forgetting, seeded, stubs
from torch_5d.models.trace.wiring import CarriedTensor, Wiring
from torch_5d.models.vision.spec import (
    ROTARY_AXES,
    SOUND,
    Modality,
    SpanRule,
    Vision,
    arguments,
    is_about_video,
    method,
)

_NAMES = {
    "image": ("get_image_features", "image_token_id"),
    "video": ("get_video_features", "video_token_id"),
}
# Text, images and videos: alone, apart and side by side.
_TYPES = (0, 0, 1, 1, 0, 0, 2, 2, 0, 1, 1, 2, 2, 0)
_SPANNING = ((1,), (1, 2), (0,))


def find(setting: Setting, wiring: Wiring) -> Vision | None:
    """None for a model that takes only text."""
    parts, core = setting.parts, setting.parts.core
    if not parts.derived or parts.task is Task.IMAGE or "image" not in getattr(core, "input_modalities", ()):
        return None
    unused = parts.unused - lora.replaced(parts.model)
    tower = {name for name in unused if parts.segment(name) == ENTRY and not SOUND.search(name)}
    vision = Vision([], tower, method(core, "get_rope_index"))
    if not tower:  # the text model of a multimodal family
        return None
    with torch.no_grad(), seeded(setting.device):
        trials = _Trials(setting, wiring, vision)
        for modality in filter(None, (_modality(setting, vision, name) for name in _NAMES)):
            vision.modalities.append(modality)
            try:
                trials.check(modality)
            except PlanError as error:
                modality.fault = str(error)
            except Exception as error:  # A forward that needs more than features fails in a way of its own.
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
                modality.fault = f"its forward needs more of the tower than one feature a token ({cause})"
    return vision


def _modality(setting: Setting, vision: Vision, name: str) -> Modality | None:
    core, given = setting.parts.core, setting.adapter.arguments
    encode, token = method(core, _NAMES[name][0]), getattr(core.config, _NAMES[name][1], None)
    read = [key for reader in (encode, vision.rotary) if reader for key in arguments(reader)]
    keys = [key for key in given if key in read or key.startswith("pixel_values")]
    keys = [key for key in keys if key not in ("input_ids", "attention_mask") and "token_type" not in key]
    keys = [key for key in keys if is_about_video(key) == (name == "video")]
    levels = getattr(getattr(core.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    width = setting.parts.embedding.embedding_dim
    return Modality(name, -1 if token is None else token, encode, keys, width, len(levels)) if keys else None


def _carry_levels(wiring: Wiring, deep: dict[int, int]) -> None:
    """Each level travels with the hidden state, from the first stage to the block that it is added after."""
    for index, block in enumerate(wiring.blocks):
        own, coming = len(block.entering), [later for later in sorted(deep) if later >= index]
        block.handed_on += [len(block.results) + own + i for i, later in enumerate(coming) if later > index]
        block.entering = block.entering + block.entering[:1] * len(coming)
        block.adds = own if index in deep else None


class _Predicate:
    """What the blocks get in place of a mask: the model's own function of a query's and a key's place."""

    ndim, shape = MaskRule.ndim, MaskRule.shape

    def __init__(self, mask_function: Callable[..., Tensor], **options: Any) -> None:
        made = options["attention_mask"]
        self.function: Callable[..., Tensor] = (
            made.function if isinstance(made, _Predicate) else mask_function
        )
        self.device = options["device"]

    def sees(self, places: Tensor) -> Tensor:
        places = places.to(self.device)
        return self.function(places[0] * 0, places[0] * 0, places[:, None], places[None]).cpu()


@contextlib.contextmanager
def _predicates() -> Iterator[None]:
    from transformers import AttentionMaskInterface

    usual = AttentionMaskInterface()[OURS]
    AttentionMaskInterface.register(OURS, _Predicate)
    try:
        yield
    finally:
        AttentionMaskInterface.register(OURS, usual)


class _Run(NamedTuple):
    calls: list[list[Any]]  # each block's arguments, and then the final norm's
    results: list[list[Tensor]]  # what each stub made up, if features may be added to it


class _Trials:
    def __init__(self, setting: Setting, wiring: Wiring, vision: Vision) -> None:
        self.setting, self.wiring, self.vision, parts = setting, wiring, vision, setting.parts
        self.state = setting.state(parts.model, parts.container, training=False)
        self.deep_stack = False
        self.types = torch.tensor([_TYPES], device=setting.device)
        self.type_keys = [key for key in setting.adapter.arguments if key.endswith("token_type_ids")]
        special = {x for key, x in vars(parts.core.config).items() if "token" in key and isinstance(x, int)}
        self.word = next(i for i in range(4, 5 + len(special)) if i not in special)

    def run(self, ids: Tensor, **others: Any) -> _Run:
        parts, found = self.setting.parts, _Run([], [])

        def block(index: int, given: Arguments) -> Any:
            found.calls.append(given.leaves)
            wiring = self.wiring.blocks[index]
            if not self.deep_stack:
                return wiring.answer(given, ids)
            leaves, form = compat.flatten(wiring.answer(given, ids))
            made = [i for i, x in enumerate(wiring.results) if isinstance(x, CarriedTensor)]
            for i in (i for i in made if leaves[i].is_floating_point()):
                leaves[i] = torch.randn(leaves[i].shape, device="cpu").to(ids.device)
            found.results.append([leaves[i].clone() for i in made])
            return compat.unflatten(leaves, form)

        def norm(*args: Any, **_: Any) -> None:
            found.calls.append(list(args))
            raise Enough

        ends = [parts.head, *(parts.model.get_submodule(name.rpartition(".")[0]) for name in parts.late)]
        changes: list[Change] = [(vars(end), "forward", norm) for end in ends if not any(end.children())]
        positions = torch.arange(ids.size(1), device=ids.device)[None] if self.vision.rotary else None
        padding = torch.arange(ids.size(1), device=ids.device)[None] == ids.size(1) - 1
        with (
            patched(self.state + stubs(parts.container, block) + changes),
            forgetting(parts.model),
            _predicates(),
            contextlib.suppress(Enough),
        ):
            self.setting.adapter.run(Inputs(ids, positions, padding, others))
        return found

    def check(self, modality: Modality) -> None:
        self._check_form(modality)
        self.deep_stack = bool(modality.levels)
        kind = 1 if modality.name == "image" else 2
        placed = self.types == kind
        ids = torch.where(placed, modality.token, self.word)
        features = torch.randn(int(placed.sum()), (1 + modality.levels) * modality.width, device="cpu")
        features = features.to(ids.device)

        def run(features: Tensor, **others: Any) -> _Run:
            return self.run(ids, mm_encoder_outputs={modality.name: modality.encoded(features)}, **others)

        try:
            seen = run(features)
        except Exception:  # It indexes or casts them as one tensor.
            modality.listed = False
            seen = run(features)
        text = self.run(torch.full_like(ids, self.word))
        typed = run(features, **dict.fromkeys(self.type_keys, self.types))
        other = run(torch.cat([-features[:1], features[1:]]))
        for index, i in self.wiring.entry:
            x, first = seen.calls[index][i], int(placed[0].nonzero()[0])
            if not close(typed.calls[index][i], x):
                raise PlanError("its embeddings depend on the token types")
            changed = (other.calls[index][i] != x).flatten(2).any(2)[0].nonzero().flatten().tolist()
            if not set(changed) <= {first} or not close(x[~placed], text.calls[index][i][~placed]):
                raise PlanError("a feature changes other tokens than its own before the first block")
            if not changed and (index, i) == self.wiring.entry[0]:
                raise PlanError("its features do not take the place of placeholder tokens")
        if self._masks(text, seen):
            raise PlanError("its attention mask depends on the placeholder tokens")
        deep, spans = self._levels(modality, seen, features, placed), self._spans(text, typed)
        if modality.name == "image":
            self.vision.deep, self.vision.spans = deep, spans
        elif (deep, spans) != (self.vision.deep, self.vision.spans):
            raise PlanError("its blocks treat videos otherwise than images")

    def _check_form(self, modality: Modality) -> None:
        parts, adapter, rotary = self.setting.parts, self.setting.adapter, self.vision.rotary
        if "mm_encoder_outputs" not in adapter.arguments or modality.encode is None:
            raise PlanError("its features do not take the place of placeholder tokens")
        if not hasattr(parts.core.config, "vision_config"):
            if method(parts.core, "get_image_tokens"):
                raise PlanError("it turns images into tokens, which you can pass as input_ids")
            raise PlanError("its config has no vision_config")
        if modality.token < 0:
            raise PlanError(f"its config has no {_NAMES[modality.name][1]}")
        for name, module in parts.model.named_modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and not SOUND.search(
                name
            ):
                raise PlanError(f"{name} is a batch norm, whose result would depend on the layout")
        if rotary and adapter.reads_longest:
            raise PlanError("its rotary tables follow the longest of several rows of positions")
        if rotary and modality.name == "image" and "image_grid_thw" in modality.keys:
            try:
                positions = self._positions(rotary, modality.token, 4)
            except (RuntimeError, ValueError):  # Each line of the image ends with a token.
                positions = self._positions(rotary, modality.token, 6)
            if len(positions) != ROTARY_AXES:
                raise PlanError(f"it has {len(positions)} rows of positions, and not {ROTARY_AXES}")
            if not torch.equal(positions[:, 0], positions[:, 1]):
                raise PlanError("an image's positions depend on the rows before it, and so on the layout")

    def _positions(self, rotary: Callable[..., Any], token: int, count: int) -> Tensor:
        """Of two equal rows, each with an image of 2 x 2 features."""
        config = self.setting.parts.core.config
        side = 2 * getattr(config.vision_config, "spatial_merge_size", 1)
        start = getattr(config, "vision_start_token_id", self.word)
        ids = torch.tensor([[start, *[token] * count, self.word]] * 2, device="cpu")
        given = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == token).long(),
            "image_grid_thw": torch.tensor([[1, side, side]] * 2, device="cpu"),
        }
        return rotary(**{key: x for key, x in given.items() if key in arguments(rotary)})[0]

    def _masks(self, text: _Run, other: _Run) -> dict[int, tuple[Tensor, Tensor]]:
        """Who sees whom in both runs, for the blocks where that differs. No other argument may."""
        found, places = {}, torch.arange(len(_TYPES), device="cpu")
        blocks = list(self.setting.parts.blocks.values())
        for index, wiring in enumerate(self.wiring.blocks):
            if len(text.calls[index]) != len(other.calls[index]):
                raise PlanError(f"block {index} takes further arguments with images")
            for i, (a, b) in enumerate(zip(text.calls[index], other.calls[index], strict=True)):
                if isinstance(a, _Predicate) and isinstance(b, _Predicate):
                    if not torch.equal(*(both := (a.sees(places), b.sees(places)))):
                        found[index] = both
                elif b is self.types and not _reads_types(blocks[index]):  # It only passes by.
                    continue
                elif i not in wiring.carried and not _same(a, b):
                    raise PlanError(f"block {index} takes a mask or token types of its own with images")
        return found

    def _spans(self, text: _Run, typed: _Run) -> SpanRule | None:
        if not (masks := self._masks(text, typed)):
            return None
        types, places = self.types[0].cpu(), torch.arange(len(_TYPES), device="cpu")
        windows = {index: self._window(index) for index in masks}
        for spanning, joined in product(_SPANNING, (False, True)):
            inside = torch.isin(types, torch.tensor(spanning, device="cpu"))
            runs = (~inside).cumsum(0) * (not joined)
            together = inside[:, None] & inside[None] & (runs[:, None] == runs[None])
            near = {i: places[:, None] - places[None] < (w or len(places)) for i, w in windows.items()}
            # Past the window a span may see itself or not, which the next trial shows.
            if all((((a | together) == b) | (together & ~near[i])).all() for i, (a, b) in masks.items()):
                far = self._past_window(spanning[0], {i: w for i, w in windows.items() if w})
                modes = {index: "whole" if index in far else "windowed" for index in masks}
                return SpanRule(self.type_keys[0], spanning, joined, modes)
        raise PlanError("its image tokens attend by a rule that is neither causal nor one of spans")

    def _window(self, index: int) -> int | None:
        return next(
            (x.window for x in self.wiring.blocks[index].example.leaves if hasattr(x, "window")), None
        )

    def _past_window(self, kind: int, windows: dict[int, int]) -> set[int]:
        """The blocks in which a span sees further back than the window."""
        if not windows:
            return set()
        ids = self.types.new_full((1, max(windows.values()) + 2), self.word)
        calls = self.run(ids, **dict.fromkeys(self.type_keys, torch.full_like(ids, kind))).calls
        return {
            index
            for index, window in windows.items()
            for x in calls[index]
            if isinstance(x, _Predicate) and x.sees(torch.tensor([0, window], device="cpu"))[1, 0]
        }

    def _levels(self, modality: Modality, seen: _Run, features: Tensor, placed: Tensor) -> dict[int, int]:
        """Which level of the features the forward adds to a block's result, for those that get one."""
        found, count = {}, len(self.wiring.blocks)
        for index, results in enumerate(seen.results):
            taken = [
                x for x in seen.calls[index + 1] if isinstance(x, Tensor) and x.shape == results[0].shape
            ]
            if any(torch.equal(x, results[0]) for x in taken):
                continue
            for level, added in enumerate(features.split(modality.width, 1)[1:]):
                expected = results[0].index_put((placed,), added, accumulate=True)
                if taken and close(taken[0], expected) and len(self.wiring.entering(index + 1)) == 1:
                    found[index] = level
            if index not in found:
                where = "the last block" if index == count - 1 else f"block {index}"
                raise PlanError(f"after {where} it does more with the features than to add them")
        return found


def _reads_types(block: nn.Module) -> bool:
    codes = (inspect.unwrap(type(module).forward).__code__ for module in block.modules())
    return any("token_type" in str(name) for code in codes for name in (*code.co_varnames, *code.co_consts))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b)
    return type(a) is type(b)


def adopt(parts: ModelParts, wiring: Wiring) -> list[Change]:
    """Adds deep-stack features to `wiring`. The changes keep the tower's own attention in place of ours."""
    if (vision := parts.vision) is None:
        return []
    _carry_levels(wiring, vision.deep)
    changes: list[Change] = []
    for name, module in parts.model.named_modules():
        weights = {n for n, _ in module.named_parameters(name)} if "config" in vars(module) else None
        if weights and weights <= vision.tower:
            changes.append((vars(module), "config", module.config))
    return changes
