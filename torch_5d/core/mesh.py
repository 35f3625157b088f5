"""The user's mesh, and the groups of ranks that are derived from it."""

import math
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.comm import groups
from torch_5d.core.comm.consistency import assert_same_on_all_ranks
from torch_5d.core.comm.groups import world
from torch_5d.core.comm.rendezvous import start_world
from torch_5d.core.errors import PlanError, divisors, nearest, suggest

DIMENSIONS = ("pp", "dp_replicate", "dp", "cp", "tp")


def init_mesh(
    *,
    pp: int = 1,
    dp_replicate: int = 1,
    dp: int = -1,
    cp: int = 1,
    tp: int = 1,
    device: str | torch.device | None = None,
) -> DeviceMesh:
    """A mesh with these dimensions, in this order. `dp=-1` takes the ranks that are left.

    Starts the default process group if there is none: from torchrun's environment, else a world of one.
    """
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    sizes = fit(dict(zip(DIMENSIONS, (pp, dp_replicate, dp, cp, tp), strict=True)), world)
    device_type = _start(device)
    with assert_same_on_all_ranks(
        "init_mesh", {name: str(size) for name, size in sizes.items()}
    ):  # Or making groups hangs.
        ranks = torch.arange(world, device="cpu").view(*sizes.values())
    lines = [groups.line(name, ranks, dim) for dim, name in enumerate(DIMENSIONS)]
    return DeviceMesh.from_group(lines, device_type, ranks, mesh_dim_names=DIMENSIONS)


def fit(sizes: dict[str, int], world: int) -> dict[str, int]:
    """`sizes` with `dp=-1` resolved, if they make up a world of this size."""
    for name, size in sizes.items():
        if type(size) is not int or (size < 1 and (name, size) != ("dp", -1)):
            raise PlanError(f"{name}={size!r} is no number of ranks. Use a whole number from 1.")
    given = {name: size for name, size in sizes.items() if size > 1}
    product = math.prod(given.values())
    if sizes["dp"] == -1 and world % product == 0:
        return sizes | {"dp": world // product}
    if product == world:
        return sizes
    ways = [f"start {'a multiple of ' if sizes['dp'] == -1 else ''}{product} ranks"]
    for name, size in given.items():
        if world % (rest := product // size) == 0:
            working = divisors(world // rest) if sizes["dp"] == -1 else [world // rest]
            ways.append(f"use {nearest(name, size, working)}")
    if sizes["dp"] != -1 and world % product == 0:
        ways.append("leave dp=-1 to take the rest")
    shown = " x ".join(f"{name}={size}" for name, size in given.items()) or "dp=1"
    raise PlanError(f"A mesh of {shown} does not match the world of {world}. Either {', or '.join(ways)}.")


def _start(device: str | torch.device | None) -> str:
    if device is None:
        on_cpu = dist.is_initialized() and dist.get_backend() == "gloo"
        device = "cuda" if torch.cuda.is_available() and not on_cpu else "cpu"
    device = torch.device(device)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", -1)) if device.index is None else device.index
        if max(index, 0) >= (count := torch.cuda.device_count()):
            raise PlanError(
                f"This rank needs GPU {max(index, 0)}, but the machine has {count}. "
                "Start one rank for each GPU, or pass device='cpu'."
            )
        if index >= 0:
            torch.cuda.set_device(index)
    if not dist.is_initialized():
        start_world(dist.get_default_backend_for_device(device))
    return device.type


def ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))


def only_group(mesh: DeviceMesh) -> ProcessGroup:
    if mesh.ndim != 1:
        raise PlanError(f"A ParallelStyle needs a 1-D mesh, not {mesh.ndim}-D. Pass a slice, as mesh['tp'].")
    return mesh.get_group()


@dataclass(frozen=True)
class Axis:
    """A line of ranks through this one."""

    group: ProcessGroup
    size: int
    rank: int


@dataclass(frozen=True)
class Domain:
    """How one kind of weight, dense or expert, lies on the ranks of a pipeline stage."""

    replicas: Axis  # hold the same shard
    cuts: tuple[Axis, ...]  # each computes with its own part: tp, or ep and expert_tp
    shards: Axis  # ZeRO's: they gather that part before they compute
    mesh: DeviceMesh  # of the parameters: the axes above that are longer than 1, in that order


class Grid:
    """The ranks of the user's mesh under all five names. Making one needs no collective."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise PlanError(f"mesh is a {type(mesh).__name__}, not a DeviceMesh. Make one with init_mesh.")
        names = ["dp" if name == "dp_shard" else name for name in mesh.mesh_dim_names or ()]
        if not names:
            raise PlanError(f"The mesh's dimensions have no names. Name them from: {', '.join(DIMENSIONS)}.")
        for name in names:
            if name not in DIMENSIONS:
                way = "Use Plan(ep=...) instead." if name == "ep" else suggest(name, DIMENSIONS)
                raise PlanError(f"The mesh has an unknown dimension {name!r}. {way}")
            if names.count(name) > 1:
                raise PlanError(f"The mesh has {name!r} twice (dp_shard is dp). Keep one.")
        if mesh.size() != dist.get_world_size():
            raise PlanError(
                f"The mesh has {mesh.size()} ranks, but the world has {dist.get_world_size()}. "
                "Pass a mesh of all ranks."
            )
        missing = [name for name in DIMENSIONS if name not in names]
        self.names = names + missing
        self.ranks = mesh.mesh.reshape(*mesh.shape, *[1] * len(missing))
        self.sizes = dict(zip(self.names, self.ranks.shape, strict=True))
        self.is_meta = mesh.device_type == "meta"
        self.device = torch.device("cpu" if self.is_meta else mesh.device_type)  # where trials have values
        if self.device.type != "cpu":
            self.device = torch.device(mesh.device_type, torch.accelerator.current_device_index())
        if self.merged(DIMENSIONS).flatten().tolist() != list(range(mesh.size())):
            raise PlanError(
                "The mesh's ranks are shuffled, and torch sorts the ranks of a group. "
                "Use init_mesh or init_device_mesh, with the dimensions in any order."
            )

    def merged(self, *parts: tuple[str, ...]) -> Tensor:
        """The ranks with each part's dimensions made one, after one dimension for all the others."""
        stride = {
            name: int(self.ranks.diff(dim=dim).flatten()[:1].sum()) for dim, name in enumerate(self.names)
        }
        # torch sorts a group's ranks, so a merged dimension must rise too: longest stride first.
        order = [name for part in parts for name in sorted(part, key=lambda name: -stride[name])]
        order = [name for name in self.names if name not in order] + order
        sizes = [math.prod(self.sizes[name] for name in part) for part in parts]
        return self.ranks.permute([self.names.index(name) for name in order]).reshape(-1, *sizes)


def _axis(purpose: str, ranks: Tensor, dim: int) -> Axis:
    group = groups.line(purpose, ranks, dim)
    return Axis(group, ranks.size(dim), group.rank())


def _domain(ranks: Tensor, cuts: tuple[str, ...], sharded: bool, device: torch.device) -> Domain:
    """From ranks as [pp, replicas, shards, *cuts]."""
    if not sharded:
        ranks = ranks.flatten(1, 2).sort(dim=1).values.unsqueeze(2)
    ranks = ranks.movedim(2, -1)
    names = ("dp_replicate", *cuts, "dp")
    axes = [_axis(name, ranks, dim) for dim, name in enumerate(names, start=1)]
    kept = [i for i, axis in enumerate(axes) if axis.size > 1] or [0]
    stage = ranks[(ranks == dist.get_rank()).flatten(1).any(1)].reshape([axes[i].size for i in kept])
    mesh = DeviceMesh.from_group(
        [axes[i].group for i in kept], device.type, stage, mesh_dim_names=tuple(names[i] for i in kept)
    )
    return Domain(axes[0], tuple(axes[1:-1]), axes[-1], mesh)


class Axes:
    """Every group that a step uses. All ranks make them together."""

    def __init__(self, grid: Grid, *, sharded: bool, ep: int, expert_tp: int) -> None:
        self.device = torch.device("meta") if grid.is_meta else grid.device
        self._grid, along = grid, self.along
        groups.connect(world(), self.device)
        self.pp, self.cp, self.tp = along("pp", "pp"), along("cp", "cp"), along("tp", "tp")
        self.stage = along("stage", "dp_replicate", "dp", "cp", "tp")
        self.same_batch = _axis("same_batch", grid.merged(("pp", "cp", "tp")), 1)
        data = grid.merged(("dp_replicate",), ("dp",)).flatten(1)
        self.data_rank, self.data_size = int((data == dist.get_rank()).nonzero()[0, 1]), data.size(1)

        dense = grid.merged(("dp_replicate",), ("dp", "cp"), ("tp",))
        self.dense = _domain(dense, ("tp",), sharded, self.device)
        self.connect(self.dense.replicas, self.dense.shards)
        # These ranks hold the same shard of a weight that tp does not cut.
        self.copies = along("copies", "dp_replicate", "tp", *(() if sharded else ("dp", "cp")))

        folded = grid.merged(("dp_replicate",), ("dp", "cp", "tp")).unflatten(2, (-1, ep * expert_tp))
        self.dispatch = _axis("dispatch", folded, 3)
        self.expert = _domain(folded.unflatten(3, (ep, expert_tp)), ("ep", "expert_tp"), sharded, self.device)

    def along(self, purpose: str, *names: str) -> Axis:
        """The ranks that differ from this one only in these dimensions. All ranks call it together."""
        axis = _axis(purpose, self._grid.merged(names), 1)
        self.connect(axis)
        return axis

    def connect(self, *axes: Axis) -> None:
        """Only those that a step uses, since a communicator takes GPU memory."""
        for axis in axes:
            groups.connect(axis.group, self.device)
