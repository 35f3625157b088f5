"""What went where, in words. Any rank works it out for all, with no collective."""

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.comm.rank_errors import describe_ranks
from torch_5d.core.mesh import Grid
from torch_5d.core.segments import ENTRY
from torch_5d.core.shard_spec import ShardLayout, chunk
from torch_5d.models.verify import alterations
from torch_5d.plan import COMPARE_EVERY
from torch_5d.runtime.program import Program
from torch_5d.runtime.repack.limits import Freedom, RepackLimits
from torch_5d.zero.weight import Weight

_LISTED = 32  # ranks. Of more, each pipeline rank's fullest stands for the rest
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def describe(program: Program, mesh: DeviceMesh) -> str:
    sizes = " x ".join(
        f"{name}={size}" for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)
    )
    plan = dataclasses.replace(program.plan, seed=program.state.seed)  # A checkpoint brings its own.
    chosen = [f.name for f in dataclasses.fields(plan) if getattr(plan, f.name) != f.default]
    usual = {"ranks_per_node": mesh.size(), "compare_every": COMPARE_EVERY}
    chosen = [name for name in chosen if getattr(plan, name) != usual.get(name)]
    lines = [
        f"{type(program.parts.model).__name__} on {mesh.size()} {mesh.device_type} ranks: {sizes}",
        "  plan: " + ", ".join(f"{name}={getattr(plan, name)}" for name in chosen),
    ]
    for stage, ranks in enumerate(program.stages.placement):
        lines.append(
            f"  stage {stage} on pp rank {' and '.join(map(str, ranks))}: {_contents(program, stage)}"
        )
    lines += _repacking(program)
    return "\n".join([*lines, "", *_placements(program), "", *_memory(program, mesh)])


def _repacking(program: Program) -> list[str]:
    """Why batches are repacked less than the plan allows, if they are."""
    freedom, reason = RepackLimits(program).now(list(alterations.hooks(program.parts.model)))
    what = "rows run as given" if freedom is Freedom.AS_GIVEN else "no prefix is shared"
    return [f"  repack: {what}, because {reason}"] if reason and program.plan.repack else []


def _contents(program: Program, stage: int) -> str:
    blocks, segments = program.stages.blocks(stage), program.stages.segments(stage)
    found = ["embedding"] if ENTRY in segments else []
    if blocks:
        found.append(f"blocks {blocks[0]}-{blocks[-1]}" if len(blocks) > 1 else f"block {blocks[0]}")
    if program.parts.exit in segments:
        found.append("head")
    return ", ".join(found) or "nothing"


def _table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    cells = ([pad(x, width) for pad, x, width in zip(pads, row, widths, strict=True)] for row in rows)
    return [f"  {'  '.join(row)}".rstrip() for row in cells]


def _placements(program: Program) -> list[str]:
    """Weights that differ only in their block's number share a row."""
    alike: dict[tuple[str, str, str], list[Weight]] = defaultdict(list)
    for weight in program.zero.everything:
        key = _INDEX.sub("*", weight.name), str(list(weight.layout.shape)), _placement(weight)
        alike[key].append(weight)
    rows = [("weight", "shape", "pp ranks", "placement")]
    for (name, shape, placement), weights in alike.items():
        holders = describe_ranks((rank for weight in weights for rank in weight.holders), most=3).partition(
            " "
        )[2]
        rows.append((name if len(weights) > 1 else weights[0].name, shape, holders, placement))
    return _table(rows, left=4)


def _placement(weight: Weight) -> str:
    layout, found = weight.layout, []
    if weight.domain.replicas.size > 1:
        found.append(f"Replicate over {weight.domain.replicas.size} replicas")
    names = ("tp",) if len(layout.cuts) == 1 else ("ep", "expert_tp")
    for name, (cut, size, _) in zip(names, layout.cuts, strict=True):
        if size > 1 and cut is None:
            found.append(f"Replicate over {name}={size}")
        elif size > 1 and cut:
            notes = ["fused"] * (len(cut.ranges[0]) > 1) + ["uneven"] * (len(set(cut.sizes)) > 1)
            notes += ["KV heads copied"] * cut.overlaps
            found.append(f"Shard({cut.dim}) over {name}={size}" + f" ({', '.join(notes)})" * bool(notes))
    if (shards := weight.domain.shards.size) > 1:
        how = f"Shard({layout.shard_dim})" if layout.shards > 1 else "Replicate"
        found.append(f"{how} over {shards} ZeRO ranks")
    trained = weight.trainable if weight.parameter is None else weight.parameter.requires_grad
    return ", ".join((found or ["whole"]) + ["tied"] * (len(weight.names) > 1) + ["frozen"] * (not trained))


@functools.lru_cache(maxsize=64)
def _sizes(layout: ShardLayout, shards: int) -> list[tuple[int, int]]:
    """The numbers in the shard and in the part of each rank of a replica, in the order of its mesh."""
    found = []
    for ranks in itertools.product(*(range(size) for _, size, _ in layout.cuts)):
        cuts = tuple((cut, size, rank) for (cut, size, _), rank in zip(layout.cuts, ranks, strict=True))
        shape = list(dataclasses.replace(layout, cuts=cuts).padded_shape)
        part, length = math.prod(shape), shape.pop(layout.shard_dim) if layout.shards > 1 else 1
        row = math.prod(shape)
        found += [(row * len(chunk(length, layout.shards, i % layout.shards)), part) for i in range(shards)]
    return found


def _prices(program: Program, weight: Weight, pp_rank: int) -> tuple[int, ...]:
    """Bytes for each number of the shard as weight, gradient and state, and of the part during a call."""
    plan, size, owned = program.plan, weight.dtype.itemsize, weight.holders[0] == pp_rank
    trained = weight.trainable if weight.parameter is None else weight.parameter.requires_grad
    computed, sharded = weight.compute_dtype(plan.param_dtype), weight.layout.shards > 1
    copy = computed.itemsize * (plan.zero != 3 if sharded else computed != weight.dtype)
    summed = plan.reduce_dtype.itemsize * (trained and sharded and plan.zero == 1)
    return size, size * (trained and owned), 2 * size * (trained and owned), copy + summed


def _bytes(program: Program, pp_rank: int) -> list[list[int]]:
    """For each rank of that pipeline rank, in rising order: its parameters, and its bytes as priced."""
    axes = program.axes
    index = {rank: i for i, rank in enumerate(dist.get_process_group_ranks(axes.stage.group))}
    totals = [[0] * 5 for _ in index]
    for domain in (axes.dense, axes.expert):
        held = [w for w in program.zero.everything if pp_rank in w.holders and w.domain is domain]
        places = [[0] * 5 for _ in range(len(index) // domain.replicas.size)]
        for (layout, prices), count in Counter(
            (w.layout, _prices(program, w, pp_rank)) for w in held
        ).items():
            for place, (shard, part) in zip(places, _sizes(layout, domain.shards.size), strict=True):
                for column, amount in enumerate((shard, *(shard * x for x in prices[:3]), part * prices[3])):
                    place[column] += count * amount
        # All pipeline ranks are laid out alike, so this one's mesh serves for any.
        for rank, place in zip(domain.mesh.mesh.flatten().tolist(), itertools.cycle(places)):
            totals[index[rank]] = [a + b for a, b in zip(totals[index[rank]], place, strict=True)]
    return totals


def _memory(program: Program, mesh: DeviceMesh) -> list[str]:
    rows = [["ranks", "pp rank", "parameters", "weights", "gradients", "AdamW", "gathered", "total"]]
    for pp_rank, ranks in enumerate(Grid(mesh).merged(("pp",)).T.tolist()):
        alike = defaultdict(list)
        for rank, totals in zip(sorted(ranks), _bytes(program, pp_rank), strict=True):
            alike[tuple(totals)].append(rank)
        if mesh.size() > _LISTED:
            alike = defaultdict(list, {max(alike, key=lambda totals: sum(totals[1:])): ranks})
        for (count, *sizes), holders in alike.items():
            who = describe_ranks(holders, most=_LISTED if mesh.size() <= _LISTED else 2).partition(" ")[2]
            rows.append([who, str(pp_rank), f"{count:,}", *map(_amount, (*sizes, sum(sizes)))])
    whose = "each rank" if mesh.size() <= _LISTED else "the fullest rank in each row"
    away = " (all but the gathered weights on the host)" * program.plan.offload_weights
    return [f"  memory of {whose}, without activations{away}:", *_table(rows, left=2)]


def _amount(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
