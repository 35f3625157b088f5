"""Reads back what a model carried from its source when it was saved."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from torch_5d.checkpoint.reader import Order, Reader
from torch_5d.weights.carried import SIDE, UNUSED, CarriedState, attach, of
from torch_5d.weights.tiled import Tiled


def ordered(order: Order, rank: int, size: int) -> Callable[[nn.Module], None]:
    """Orders this rank's share of a checkpoint's. The result gives it to a model, once `order` is filled."""
    reader, origin = order.reader, order.reader.manifest.origin
    if "run" not in origin:  # It is from before models carried anything, so the model keeps what it has.
        return lambda model: attach(model, replace(of(model), run=reader.manifest.id, unmarked=True))
    carried = CarriedState(origin["run"], dict(origin.get("source", {})))
    carried.script, carried.unmarked = origin.get("script"), origin.get("unmarked", False)
    carried.files = files_in(reader) if rank == 0 else {}
    for number, key in enumerate(key for key in reader.manifest.tensors if key.startswith(UNUSED)):
        dtype, shape = reader.form(key)
        own = Tiled.whole(order.whole(key), True) if number % size == rank else Tiled(dtype, tuple(shape), [])
        carried.unused[key.removeprefix(UNUSED)] = own
    # An adapter's checkpoint leaves the source's unused tensors, like the base, to the model.
    kept = ("weight_files", "unused") if "base" in origin else ("weight_files",)
    return lambda model: attach(model, replace(carried, **{name: getattr(of(model), name) for name in kept}))


def files_in(reader: Reader) -> dict[str, bytes]:
    names = reader.manifest.origin.get("source", {}).get("files", {})
    contents = reader.own(0, SIDE) if names else {}
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{reader.folder} has a side file {name!r}, outside its folder.")
    return {name: contents.get(str(number), b"") for number, name in enumerate(names)}
