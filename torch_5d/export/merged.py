"""A PEFT model as the plain model with its adapters merged. One merged weight is in memory at a time."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_5d.checkpoint import origin
from torch_5d.config.source import ModelSource
from torch_5d.core.names import named_tensors
from torch_5d.core.shard_spec import Box
from torch_5d.export.exported_files import Trained
from torch_5d.models.hf import mtp, saved_layout
from torch_5d.models.hf.peft_merge import Merger
from torch_5d.weights import carried
from torch_5d.weights.add_mtp import add_mtp
from torch_5d.weights.boxes import extent
from torch_5d.weights.errors import CheckpointError, some
from torch_5d.weights.safetensors_io import Form
from torch_5d.weights.sources import open_source

_OF_ADAPTERS = ("adapters", "trained", "base", "dtypes")
_PEFTS_WAY = "Export the adapter, and merge it with PEFT's merge_and_unload."


def merged(trained: Trained, base: str | None = None) -> Trained:
    """`base` is the folder with the weights under it, if `trained` holds only its adapter."""
    merger = _merger(trained)
    whole = _with_base(trained, merger.model, base) if base else trained
    keys = dict.fromkeys(filter(None, map(merger.key_of, whole.first)))
    names = {key: merger.name_of(key) for key in keys}
    updates = {key: merger.updates_of(key) for key in keys}
    if missing := [x for key in keys for x in (names[key], *updates[key]) if x not in whole.first]:
        raise CheckpointError(f"The adapter's config asks for {some(missing)}, which it lacks. {_PEFTS_WAY}")
    # Tied weights stay so only if the same is added to each.
    leaders: dict[tuple[str, ...], str] = {}
    first = {
        key: leaders.setdefault(tuple(whole.first[x] for x in (names[key], *updates[key])), key)
        for key in keys
    }

    @functools.lru_cache(maxsize=1)
    def merge(key: str) -> Tensor:
        return merger.merged(key, lambda name: whole.whole(name).clone())

    def read(key: str, box: Box) -> Tensor:
        return merge(first[key])[box] if updates.get(key) else whole.read(names.get(key, key), box)

    dtypes = whole.origin.get("dtypes", {})
    plain = {name: x for name, x in whole.origin.items() if name not in _OF_ADAPTERS}
    plain["dtypes"] = {key: dtypes[x] for key in keys if (x := whole.first[names[key]]) in dtypes}
    return replace(
        whole,
        origin=plain,
        first=first,
        parameters={first[key] for key in keys if whole.first[names[key]] in whole.parameters},
        form=lambda key: whole.form(names.get(key, key)),
        read=read,
    )


def _merger(trained: Trained) -> Merger:
    if "adapters" not in trained.origin:
        raise CheckpointError("The model has no adapter to merge. Export it as it is.")
    adapters, settings = (origin.decoded(trained.origin.get(key)) for key in ("adapters", "config"))
    if not adapters or any(one["config"].get("peft_type") != "LORA" for one in adapters.values()):
        raise CheckpointError(f"Only LoRA adapters are merged. {_PEFTS_WAY}")
    name = trained.origin["class"]
    classes = settings and (trained.classes or saved_layout.classes(name, settings.get("model_type")))
    if (skeleton := saved_layout.skeleton(*classes, settings) if classes and classes[0] else None) is None:
        raise CheckpointError(f"{name} cannot be built from its config here. {_PEFTS_WAY}")
    if depth := mtp.depth_in(trained.first):
        add_mtp(skeleton, depth=depth)
    with warnings.catch_warnings(action="ignore"):  # PEFT gave them when the adapter was made.
        return Merger(skeleton, adapters)


def _with_base(trained: Trained, skeleton: Any, folder: str) -> Trained:
    with warnings.catch_warnings(action="ignore"):  # The run has named the unused tensors.
        source = open_source(skeleton, ModelSource(skeleton.config, weights=folder), seed=0)
    unused, tensors = carried.of(skeleton).unused_tensors(), named_tensors(skeleton)
    leaders: dict[int, str] = {}
    first = {name: leaders.setdefault(id(tensors[name]), name) for name in skeleton.state_dict()}

    def form(name: str) -> Form:
        if name in trained.first:
            return trained.form(name)
        x = unused[name] if name in unused else tensors[name]
        wide = name not in unused and x.dtype.is_floating_point
        return torch.promote_types(x.dtype, torch.float32) if wide else x.dtype, tuple(x.shape)

    def read(name: str, box: Box) -> Tensor:
        if name in trained.first:
            return trained.read(name, box)
        if name in unused:
            return unused[name].tiles[0][1][box]
        source.fill(name, box, out := torch.empty(extent(box), dtype=form(name)[0], device="cpu"))
        return out

    parameters = trained.parameters | {name for name, _ in skeleton.named_parameters()}
    return replace(
        trained, first=first | trained.first, parameters=parameters, form=form, read=read, unused=list(unused)
    )
