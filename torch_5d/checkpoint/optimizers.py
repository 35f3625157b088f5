"""Optimizers' state and settings, by the names of their parameters.

Stages may number their groups and optimizers differently, so a parameter records which settings it had,
and only a group with no parameters is found by its number.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.checkpoint import values
from torch_5d.checkpoint.local_state import LocalState, LocalTensor
from torch_5d.checkpoint.reader import Order
from torch_5d.core import compat
from torch_5d.optim.offloaded import PiecewiseAdamW
from torch_5d.weights.errors import CheckpointError, some
from torch_5d.weights.tiled import Tiled

# These choose a kernel for this machine, and are no part of a run's state.
_KERNELS = ("foreach", "fused", "capturable", "differentiable")
# The stock optimizers' scalars, which a scalar parameter's shape would not tell from its moments.
_COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass
class _Group:
    optimizer: Any
    place: list[int]  # the optimizer's number, and the group's
    settings: dict[str, Any]  # the optimizer's own dict
    members: list[LocalTensor]

    @property
    def kind(self) -> str:
        return "AdamW" if self.offloaded else type(self.optimizer).__name__

    @property
    def offloaded(self) -> bool:
        return isinstance(self.optimizer, PiecewiseAdamW)


def _groups(optimizer: Any, own: LocalState) -> Iterator[_Group]:
    held, seen = {id(x.tensor): x for x in own.held if x.tensor is not None}, set[str]()
    for number, one in enumerate(optimizer if isinstance(optimizer, list | tuple) else [optimizer]):
        if not (hasattr(one, "param_groups") and hasattr(one, "state")):
            raise ValueError(
                f"optimizer holds a {type(one).__name__}, which is no optimizer. "
                "Put a scheduler's state_dict() and other values in extra."
            )
        if other := [key for key in one.state if not isinstance(key, Tensor)]:
            raise ValueError(
                f"{type(one).__name__} has state of no parameter, {other[0]!r}. Put it in extra."
            )
        for index, group in enumerate(one.param_groups):
            # A rank that owns no weight gives its optimizer an empty stand-in.
            if foreign := [p for p in group["params"] if id(p) not in held and p.numel()]:
                raise ValueError(
                    f"{type(one).__name__} has a parameter of shape {list(foreign[0].shape)} that is not the "
                    "model's. Make the optimizer from model.parameters(), after parallelize."
                )
            members = list(dict.fromkeys(held[id(p)] for p in group["params"] if id(p) in held))
            if twice := [x.name for x in members if x.name in seen]:
                raise ValueError(f"Two optimizers have {some(twice)}. Give each parameter to one.")
            seen.update(x.name for x in members)
            yield _Group(one, [number, index], group, members)


def describe(optimizer: Any, own: LocalState, tensors: dict[str, Tiled]) -> dict[str, Any]:
    """This stage's part of the manifest. Adds the state to `tensors`."""
    groups, parameters, whole = [], {}, dict[str, Tensor]()
    for number, group in enumerate(_groups(optimizer, own)):
        settings = _settings(group, f"settings.{own.stage}.{number}", whole)
        groups.append({"class": group.kind, "place": group.place, "settings": settings})
        for held in group.members:
            shaped, local, other = [], [], {}
            for name, value in group.optimizer.state.get(held.tensor, {}).items():
                key = f"optimizer.{held.name}.{name}"
                if _is_shaped(name, value, held):
                    values.check(compat.local(value), key)
                    tensors[key] = held.tiled(value)
                    shaped.append(name)
                    plain = not (isinstance(value, DTensor) or group.offloaded)
                    local += [name] * (held.weight is not None and plain)
                else:
                    other[name] = values.encode(_unwrapped(value, held, key), key, whole)
            parameters[held.name] = {"group": number, "shaped": shaped, "local": local, "other": other}
    tensors |= {key: Tiled.whole(x, own.leads) for key, x in whole.items()}
    return {"groups": groups, "parameters": parameters}


def _settings(group: _Group, key: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    settings = {}
    for name, value in group.settings.items():
        names = isinstance(value, list) and all(isinstance(x, str) for x in value)  # as `param_names`
        if name == "params" or name in _KERNELS or names or callable(value):
            continue
        try:
            settings[name] = values.encode(value, f"{key}.{name}", tensors)
        except ValueError:
            warnings.warn(
                f"{group.kind}'s setting {name!r} is a {type(value).__name__}, and is not saved.",
                stacklevel=6,
            )
    return settings


def _is_shaped(name: str, value: Any, held: LocalTensor) -> bool:
    """Whether it has an element for each of the parameter's."""
    assert held.tensor is not None
    if isinstance(value, DTensor):
        like = held.tensor
        return isinstance(like, DTensor) and (value.shape, value.placements) == (like.shape, like.placements)
    return isinstance(value, Tensor) and value.shape == held.layout.shard_shape and name not in _COUNTERS


def _is_whole(held: LocalTensor) -> bool:
    return held.layout.shards == 1 and all(cut is None or size == 1 for cut, size, _ in held.layout.cuts)


def _unwrapped(value: Any, held: LocalTensor, key: str) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim and not _is_whole(held):
        raise ValueError(
            f"{key} has shape {list(value.shape)}, not its sharded parameter's, so it has no meaning on "
            "another layout. Use an element-wise optimizer, or torch_5d.Muon."
        )
    return value.full_tensor() if isinstance(value, DTensor) and _is_whole(held) else compat.local(value)


def merge(stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    groups, parameters = list[Any](), dict[str, Any]()
    for stage in stages:
        parameters |= {k: p | {"group": p["group"] + len(groups)} for k, p in stage["parameters"].items()}
        groups += stage["groups"]
    return {"groups": groups, "parameters": parameters}


def restore(optimizer: Any, own: LocalState, order: Order) -> list[Callable[[], None]]:
    """Orders what these optimizers need. The functions put it in place, once the order is filled."""
    groups, manifest = list(_groups(optimizer, own)), order.reader.manifest
    if (saved := manifest.optimizer) is None:
        if not groups:
            return []
        raise CheckpointError(f"{order.reader.folder} was saved with no optimizer. Load it with none.")
    first, steps = manifest.first_names(), list[Callable[[], None]]()
    sources: list[dict[int, str]] = [{} for _ in groups]  # the saved groups of each one's members
    for group, found in zip(groups, sources, strict=True):
        for held in group.members:
            assert held.tensor is not None
            if entry := saved["parameters"].get(first.get(held.name)):
                found[entry["group"]] = held.name
                state = _state(entry, first[held.name], held, order)
                steps.append(partial(_put_state, group, held, state, entry))
            elif held.tensor.requires_grad:
                raise CheckpointError(
                    f"{held.name} was in no optimizer when {order.reader.folder} was saved. "
                    "Build the optimizer as it was, or load with none."
                )
    taken = {number for found in sources for number in found}
    for group, found in zip(groups, sources, strict=True):
        found = found or _in_its_place(group, saved["groups"], taken)
        steps.append(_restore_settings(group, found, saved["groups"], order))
    _check_none_left_out(groups, own, order)
    return steps


def _in_its_place(group: _Group, saved: list[dict[str, Any]], taken: set[int]) -> dict[int, str]:
    """For a group with no members, one that was saved under its number, if possible not another group's."""
    alike = [i for i, one in enumerate(saved) if (one["class"], one["place"]) == (group.kind, group.place)]
    return {min(alike, key=taken.__contains__): ""} if alike else {}


def _check_none_left_out(groups: Sequence[_Group], own: LocalState, order: Order) -> None:
    saved, first = order.reader.manifest.optimizer or {}, order.reader.manifest.first_names()
    members = {held.name for group in groups for held in group.members}
    trained = [x for x in own.held if x.tensor is not None and x.tensor.requires_grad]
    entries = {x.name: saved["parameters"].get(first.get(x.name)) for x in trained if x.name not in members}
    if lost := [name for name, entry in entries.items() if entry and (entry["shaped"] or entry["other"])]:
        raise CheckpointError(
            f"{order.reader.folder} has optimizer state for {some(lost)}, which no optimizer here has. "
            "Pass all the optimizers that were saved, or none."
        )


def _state(entry: dict[str, Any], stored: str, held: LocalTensor, order: Order) -> dict[str, Any]:
    state = {name: values.decode(value, order.whole) for name, value in entry["other"].items()}
    if not _is_whole(held) and (cut := [k for k, x in state.items() if isinstance(x, Tensor) and x.ndim]):
        raise CheckpointError(
            f"The optimizer's {cut[0]} of {held.name} is not shaped like that parameter, so it cannot be "
            "sharded. Load it on a layout that does not shard the parameter, or with no optimizer."
        )
    for name in entry["shaped"]:
        dtype = order.reader.form(key := f"optimizer.{stored}.{name}")[0]
        follows = dtype == order.reader.form(f"model.{stored}")[0]
        state[name] = held.order(order, key, held.dtype if follows else dtype)
    return state


def _put_state(group: _Group, held: LocalTensor, state: dict[str, Any], entry: dict[str, Any]) -> None:
    assert held.tensor is not None
    group.optimizer.state.pop(held.tensor, None)  # first, so that the device never holds both
    on_device = group.settings.get("fused") or group.settings.get("capturable")
    device = held.tensor.device
    for name, value in () if group.offloaded else state.items():
        if name in entry["shaped"]:
            # `BF16AdamW` may have saved it, and torch's own needs its moments in the weight's dtype.
            value = value.to(device, held.dtype if isinstance(group.optimizer, torch.optim.AdamW) else None)
            state[name] = (
                held.weight.as_dtensor(value) if held.weight and name not in entry["local"] else value
            )
        elif isinstance(value, Tensor) and value.ndim and isinstance(held.tensor, DTensor):
            state[name] = DTensor.from_local(value.to(device), held.tensor.device_mesh)
        elif name != "step" or on_device:
            state[name] = compat.tree_map_only(Tensor, lambda x: x.to(device), value)
    if state:
        group.optimizer.state[held.tensor] = state


def _restore_settings(
    group: _Group, found: dict[int, str], saved: list[dict[str, Any]], order: Order
) -> Callable[[], None]:
    """`found` has a member's name for each saved group that members were in."""
    for number, name in found.items():
        if saved[number]["class"] != group.kind:
            raise CheckpointError(
                f"{name} was trained with {saved[number]['class']}, and is now given to {group.kind}. "
                "Use the same optimizer, or load with none."
            )
    small = Order(order.reader)
    each = {
        name: {key: values.decode(x, small.whole) for key, x in saved[number]["settings"].items()}
        for number, name in found.items()
    }
    small.fill()
    (name, settings), *others = each.items() or [("", {})]
    for other, theirs in others:
        for key in sorted(settings.keys() | theirs.keys()):
            if (a := _as_python(settings.get(key))) != (b := _as_python(theirs.get(key))):
                raise CheckpointError(
                    f"{name} and {other} are in one group of {group.kind}, but were saved with {key}={a} "
                    f"and {key}={b}. Group the parameters as they were."
                )
    return partial(_put_settings, group.settings, settings)


def _as_python(value: Any) -> Any:
    return compat.tree_map_only(Tensor, Tensor.tolist, value)


def _put_settings(settings: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        settings[key] = _like(settings[key], value) if key in settings else value


def _like(now: Any, saved: Any) -> Any:
    """A tensor setting is kept and filled, since a captured graph may read it."""
    if isinstance(now, Tensor) and isinstance(saved, Tensor | float | int):
        return now.copy_(saved) if isinstance(saved, Tensor) else now.fill_(saved)
    if isinstance(now, tuple | list) and isinstance(saved, tuple | list) and len(now) == len(saved):
        return type(saved)(map(_like, now, saved))
    return saved.item() if isinstance(now, float | int) and isinstance(saved, Tensor) else saved
