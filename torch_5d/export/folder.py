"""`export_hf`: a folder that `from_pretrained` loads.

A parallel model's ranks first save their shards to a hidden folder, and then share out the files to write
from there. So no rank ever holds more than a slab of one tensor.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.checkpoint import carried_state, manifest, origin, saving, values
from torch_5d.checkpoint.atomic_folder import Staging
from torch_5d.checkpoint.contents import Contents
from torch_5d.checkpoint.coordinator import Coordinator, as_path, begin
from torch_5d.checkpoint.local_state import LocalState, as_module, local_state_of
from torch_5d.checkpoint.reader import Reader
from torch_5d.config import adapter_base
from torch_5d.config.repository import INDEX, SINGLE, Repository
from torch_5d.core.shard_spec import Box
from torch_5d.export import target
from torch_5d.export.exported_files import Exported, Output, Trained
from torch_5d.export.merged import merged
from torch_5d.models.hf import peft_files
from torch_5d.weights import carried, safetensors_io
from torch_5d.weights.boxes import extent, overlap, within
from torch_5d.weights.errors import CheckpointError

SHARD_BYTES = 5 * 10**9
EXPORT = "hf"  # In a dump folder.


@torch.no_grad()
def export_hf(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = SHARD_BYTES,
    force: bool = False,
    merge: bool = False,
) -> None:
    """Writes the model that `model` was loaded from with its new weights, or its adapters. All ranks call it.

    `dtype` casts the weights. With `merge`, a PEFT model gives the plain one with its adapters merged. Unless
    `force` is set, it raises `CheckpointError` if `path` holds another model, or if transformers could not
    compute what `model` does, as when a `Routing` has added a bias.
    """
    model = as_module(model)
    ranks = begin(model, "Exporting to", path)
    with ranks:
        check_arguments(dtype, max_shard_bytes)
        own = local_state_of(model)
        only = origin.adapter_names(own) if peft_files.is_peft(own.module) and not merge else None
        contents = Contents(own, None, None, ranks.rank, only) if ranks.size > 1 else None
    staging, _ = Staging.agreed(ranks, path)
    try:
        if contents:
            saving.write(ranks, staging, contents, commit=False)
        with ranks:
            trained = _in_checkpoint(Reader(staging.folder)) if contents else _in_memory(own)
            trained.classes = type(peft_files.base(own.module)), type(own.config)
            exported = Exported(merged(trained) if merge else trained, dtype, max_shard_bytes, force)
        _write(ranks, staging, None if ranks.fault else exported)
    finally:
        staging.close()


def check_export(path: Path, model: nn.Module, merge: bool = False) -> None:
    """Raises what `export_hf` would once `model` has trained, and writes nothing. All ranks call it."""
    ranks = begin(model, "Exporting to", path)
    with ranks:
        own = local_state_of(model)
        forms = {name: (held.dtype, held.layout.shape) for held in own.held for name in held.names}
        if ranks.rank == 0:
            # Training will move every balancing bias from zero.
            trained = described(own, forms, lambda name, box: torch.ones(extent(box), device="cpu"))
            trained.classes = type(peft_files.base(own.module)), type(own.config)
            trained = merged(trained) if merge else trained
            _target(as_path(path), Exported(trained, None, SHARD_BYTES, force=False))
    ranks.agree()


def export_checkpoint(
    checkpoint: Path,
    path: Path,
    dtype: torch.dtype | None,
    max_shard_bytes: int,
    force: bool,
    merge: bool = False,
    base: str | None = None,
) -> Exported:
    """The same from a checkpoint, in this process alone. `base` is the new place of an adapter's base."""
    ranks = Coordinator(nn.Module(), f"Exporting {checkpoint} to {path}")
    with ranks:
        check_arguments(dtype, max_shard_bytes)
        reader = Reader(as_path(checkpoint))
        for rank in range(len(reader.manifest.files)):
            reader.manifest.checked_file(reader.folder, rank)
        trained = _in_checkpoint(reader)
        # A run that is older than its id can be sure of no export but that in its dump folder.
        own = as_path(path).resolve() == reader.folder.resolve().parent.parent / EXPORT
        trained.origin["unmarked"] &= own
        if base and "base" not in trained.origin:
            raise CheckpointError(f"{checkpoint} holds all of its model's weights. Leave out --base.")
        if "base" in trained.origin and (merge or base):
            found = adapter_base.verified(trained.origin["base"], checkpoint, base)
            trained = merged(trained, str(found.folder)) if merge else _based_on(trained, found)
        elif merge:
            trained = merged(trained)
        exported = Exported(trained, dtype, max_shard_bytes, force)
    staging, _ = Staging.agreed(ranks, path)
    try:
        _write(ranks, staging, exported)
    finally:
        staging.close()
    return exported


def _based_on(trained: Trained, base: Repository) -> Trained:
    adapters = origin.decoded(trained.origin["adapters"])
    for adapter in adapters.values():
        adapter["config"] |= adapter_base.settings(base)
    return replace(trained, origin=trained.origin | {"adapters": values.encode(adapters, "adapters", {})})


def check_arguments(dtype: Any, max_shard_bytes: Any) -> None:
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"dtype={dtype!r} is no type of weights. Use one such as torch.bfloat16, or None.")
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes={max_shard_bytes!r} is no size. Use a whole number from 1.")


def _in_checkpoint(reader: Reader) -> Trained:
    saved = reader.manifest
    unused = [key for key in saved.tensors if key.startswith(carried.UNUSED)]
    keys = {name: f"model.{name}" for name in saved.first_names()} | {key: key for key in unused}

    def read(name: str, box: Box) -> Tensor:
        out = torch.empty(extent(box), dtype=reader.form(keys[name])[0], device="cpu")
        reader.fill({keys[name]: [(box, out)]})
        return out

    return Trained(
        {"run": saved.id, "unmarked": "run" not in saved.origin} | saved.origin,
        saved.first_names(),
        set(saved.parameters),
        lambda name: reader.form(keys[name]),
        read,
        unused,
        lambda: carried_state.files_in(reader),
    )


def _in_memory(own: LocalState) -> Trained:
    """A rank that is alone holds every tensor whole, though a fused one perhaps in another order."""
    tensors = {name: x.tiled(x.tensor) for x in own.held if x.tensor is not None for name in x.names}
    tensors |= carried.of(own.module).unused_tensors()

    def read(name: str, box: Box) -> Tensor:
        out = torch.empty(extent(box), dtype=tensors[name].dtype, device="cpu")
        for place, tile in tensors[name].tiles:
            if (both := overlap(place, box)) is not None:
                out[within(both, box)] = tile[within(both, place)].cpu()
        return out

    return described(own, {name: (x.dtype, x.shape) for name, x in tensors.items()}, read)


def described(
    own: LocalState, forms: Mapping[str, safetensors_io.Form], read: Callable[[str, Box], Tensor]
) -> Trained:
    first = {name: held.name for held in own.held for name in held.names}
    return Trained(
        origin.describe(own),
        first,
        {held.name for held in own.held if held.is_parameter},
        forms.__getitem__,
        read,
        [name for name in forms if name not in first],
        lambda: carried.of(own.module).files,
    )


def _target(folder: Path, exported: Exported) -> target.Target:
    writes = [*exported.weights, *exported.texts, *exported.side_files]
    shapes = (output.form[1] for file in exported.weights.values() for output in file.values())
    return target.Target(folder, exported.model.origin, writes, shapes, exported.force)


def _write(ranks: Coordinator, staging: Staging, exported: Exported | None) -> None:
    """`exported` is None on a rank with a fault."""
    with ranks:
        if exported and ranks.rank == 0:
            _target(staging.target, exported)
    ranks.decide()
    assert exported is not None
    files = list(exported.weights.items())
    mark = target.mark(exported.model.origin, [*exported.weights, *exported.texts], exported.side_files)
    with ranks:
        for number, (name, outputs) in enumerate(files):
            if number * ranks.size // len(files) == ranks.rank:  # spread out, over as many machines as can be
                (staging.folder / name).parent.mkdir(exist_ok=True)
                safetensors_io.write_file(staging.folder / name, _parts(outputs, mark))

    def commit(reports: list[Any]) -> None:
        target = _target(staging.target, exported)
        others = target.to_write(
            {name: x for name, x in exported.model.files().items() if name in exported.side_files}
        )
        others |= {name: text.encode() for name, text in exported.texts.items()}
        staging.sweep()
        for path in list(staging.folder.iterdir()):
            if path.name == manifest.NAME or manifest.SHARD.fullmatch(path.name):
                path.unlink()
        for name, content in others.items():
            (staging.folder / name).parent.mkdir(exist_ok=True)
            safetensors_io.write_file(staging.folder / name, [content])
        last = SINGLE if SINGLE in exported.weights else list(exported.texts)[-1]
        staging.commit(last, lambda name: False, withdraw=last == INDEX)
        target.remove_stale([*exported.weights, *others])
        staging.close()

    ranks.decide(None, commit)


def _parts(outputs: dict[str, Output], mark: dict[str, str]) -> Iterator[bytes | memoryview]:
    # Otherwise in the model's order, so that neighbouring reads share blocks. Wide types first aligns them.
    order = sorted(outputs, key=lambda key: -outputs[key].form[0].itemsize)
    yield safetensors_io.header({key: outputs[key].form for key in order}, mark)
    for key in order:
        yield from map(safetensors_io.raw, outputs[key].slabs())
