"""Images for a dry run's batch. Every row gets the same, and none takes memory until it is encoded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.dry_run.values import SMALL, Values
from torch_5d.models.vision import samples
from torch_5d.models.vision.media import along
from torch_5d.runtime.program import Program

_PATCHES = 48, 48  # of a picture, where it keeps its own size


class _Indexing(compat.TorchDispatchMode):
    """Sizes follow from ids and grids, so integers keep their values. Other masks take out no token."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, values = kwargs or {}, self.values
        if func is torch.ops.aten.index.Tensor:
            args = args[0], [index for given in args[1] for index in self._as_numbers(given)]
        elif torch.Tag.dynamic_output_shape in func.tags and args[0].is_meta:
            found = func(*compat.tree_map_only(Tensor, values.on_host, args), **kwargs)
            return compat.tree_map_only(Tensor, self._sent, found)
        result = func(*args, **kwargs)
        given, made = (
            [x for x in compat.tree_leaves(tree) if isinstance(x, Tensor) and x.is_meta]
            for tree in ((args, kwargs), result)
        )
        small = made and all(not x.is_floating_point() and x.numel() <= SMALL for x in made)
        if small and not any(map(values.known, made)) and all(map(values.known, given)):
            values.follow(func, args, kwargs, result)
        return result

    def _sent(self, x: Tensor) -> Tensor:
        self.values.set(sent := torch.empty(x.shape, dtype=x.dtype, device="meta"), x)
        return sent

    def _as_numbers(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype != torch.bool or not index.is_meta:
            return [index]
        mask = (
            self.values.on_host(index) if self.values.known(index) else torch.ones(index.shape, device="cpu")
        )
        return [self._sent(x) for x in mask.nonzero().unbind(1)]

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _Indexing(self.values):
                return function(*args, **kwargs)

        return run


def with_images(model: Any, program: Program, values: Values, ids: Tensor, share: float) -> dict[str, Tensor]:
    """A batch in which about this `share` of the tokens stand for images, and a `program` that takes it.

    `model` is a plain copy on the meta device.
    """
    indexing, recorder = _Indexing(values), program.recorder
    assert recorder.tower is not None
    vars(recorder)["run"] = indexing.around(recorder.run)
    for modality in recorder.tower.vision.modalities:
        modality.encode = indexing.around(modality.encode)
    picture = indexing.around(samples.picture)(model, None, _PATCHES)
    if picture is None:
        raise PlanError(f"A dry run cannot make up images for a {type(model).__name__}. Use image_share=0.")
    (rows, length), tokens = (
        ids.shape,
        torch.tensor(samples.placeholders(model.config, picture), device="cpu"),
    )
    if (most := length // (len(tokens) + 2)) == 0:
        raise PlanError(f"An image takes {len(tokens)} tokens, and a row has {length}. Use longer rows.")
    count, ids = min(max(round(share * length / picture.tokens), 1), most), ids.clone()
    ids[torch.isin(ids, tokens)] = 0
    for start in range(1, 1 + count * (len(tokens) + 1), len(tokens) + 1):
        ids[:, start : start + len(tokens)] = tokens
    small = {key: x for key, x in picture.inputs.items() if not x.is_floating_point()}
    found = samples.joined(model, [picture._replace(inputs=small)] * (rows * count), ids)
    shape = list(picture.inputs["pixel_values"].shape)
    shape[along("pixel_values", picture.inputs)] *= rows * count
    return found | {"input_ids": ids, "pixel_values": torch.ones((), device="cpu").expand(shape)}
