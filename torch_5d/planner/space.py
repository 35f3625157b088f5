"""The layouts that `parallelize` accepts, less those that could not win, and less what is pinned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import product

from torch_5d.core.errors import PlanError, nearest, suggest
from torch_5d.pipeline import schedules
from torch_5d.pipeline.table import MAX_FORWARDS, check_counts
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.shape import Shape, ceil_div

RECOMPUTE = ("none", "selective", "full")
MAX_GPUS, MAX_PP, MAX_STAGES = 2**20, 128, 1024
_TP_NODES = 4  # the most that a search lets tp span
_CP_TOKENS = 256  # the fewest of a row that it leaves a rank
_CHUNKS = (2, 3, 4, 6, 8, 12, 16)
_SEARCHED = tuple(name for name in schedules.NAMES if name not in ("gpipe", "auto"))


@dataclass(frozen=True, kw_only=True)
class Pins:
    """`None` leaves a choice to the search."""

    pp: int | None = None
    dp: int | None = None
    cp: int | None = None
    tp: int | None = None
    ep: int | None = None
    zero: int | None = None
    schedule: str | None = None
    chunks: int | None = None
    micro_batch: int | None = None
    recompute: str | None = None
    dp_replicate: int = 1
    expert_tp: int = 1

    def __post_init__(self) -> None:
        choices = {"schedule": schedules.NAMES, "recompute": RECOMPUTE}
        for field in fields(self):
            if (value := getattr(self, name := field.name)) is None:
                continue
            if name not in choices:
                require(name, value, *((0, 3) if name == "zero" else (1, MAX_PP if name == "pp" else 2**24)))
            elif value not in choices[name]:
                raise PlanError(f"There is no {name}={value!r:.60}. {suggest(str(value), choices[name])}")

    @property
    def complete(self) -> bool:
        return None not in vars(self).values()


def require(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise PlanError(f"{name}={value!r:.60} is out of range. Use a whole number from {least} to {most:,}.")


def divisors(n: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*low, *(n // d for d in low)})


def tensor_fault(shape: Shape, tp: int) -> str | None:
    """Why the model cannot be cut over `tp` ranks."""
    widths = [shape.mlp_width(kind, 1) for kind in shape.kinds]
    if tp > shape.heads:
        return f"tp={tp} is more than the model's {shape.heads} heads. Use tp={shape.heads} or less."
    if tp > (least := min([shape.vocabulary, *filter(None, widths)])):
        return f"tp={tp} is more than a layer's {least} features. Use tp={least} or less."
    if shape.fused and shape.kv_heads < tp and (tp % shape.kv_heads or shape.heads % tp):
        return f"tp={tp} cuts the fused projection's {shape.heads} heads unevenly. Use tp={shape.kv_heads}."
    return None


class Space:
    """Raises `PlanError` if the pins clash, or leave no layout."""

    def __init__(self, work: Workload, pins: Pins) -> None:
        self.work, self.pins, self.shape = work, pins, work.shape
        self._check_mesh()
        self._check_model()
        self.meshes = list(self._meshes(strict=True)) or list(self._meshes(strict=False))
        if not self.meshes:
            given = ", ".join(f"{k}={v}" for k, v in vars(pins).items() if v != getattr(Pins(), k))
            raise PlanError(
                f"No layout of {work.gpus:,} GPUs runs {work.global_batch:,} sequences of this model"
                f"{f' with {given}' if given else ''}. Each data rank needs a microbatch, tp is at most the "
                f"{self.shape.heads} heads, and ep divides dp x cp x tp. Use fewer GPUs or pins, or a larger batch."
            )

    def _check_mesh(self) -> None:
        work, pins = self.work, self.pins
        given = {name: size for name in ("pp", "dp", "cp", "tp") if (size := getattr(pins, name))}
        size, shown = math.prod(given.values()), " x ".join(f"{name}={n}" for name, n in given.items())
        if len(given) == 4 and size != work.gpus:
            raise PlanError(f"{shown} makes {size:,} GPUs, not {work.gpus:,}. Change one, or leave dp out.")
        if work.gpus % size:
            name, last = given.popitem()
            rest = size // last
            way = nearest(name, last, divisors(work.gpus // rest)) if work.gpus % rest == 0 else ""
            raise PlanError(
                f"{shown} does not divide {work.gpus:,} GPUs. Use {way or f'a multiple of {size}'}."
            )
        if (pins.dp or 1) * (pins.micro_batch or 1) >= work.global_batch + (pins.dp or 1):
            raise PlanError(
                f"dp x micro_batch = {pins.dp or 1} x {pins.micro_batch or 1} is more than the global batch of "
                f"{work.global_batch:,} sequences. Lower them, or raise the batch."
            )
        if (pins.cp or 1) > work.seq_len:
            raise PlanError(f"cp={pins.cp} is more than the {work.seq_len} tokens of a sequence.")
        if pins.dp and pins.dp % pins.dp_replicate:
            raise PlanError(f"dp_replicate={pins.dp_replicate} does not divide the dp={pins.dp} data ranks.")

    def _check_model(self) -> None:
        pins, experts = self.pins, self.shape.experts
        if fault := tensor_fault(self.shape, pins.tp or 1):
            raise PlanError(fault)
        if not experts and (pins.ep or 1) * pins.expert_tp > 1:
            raise PlanError(
                f"ep={pins.ep or 1}, expert_tp={pins.expert_tp}: the model has no experts. Leave both out."
            )
        if experts and ceil_div(experts.width, pins.expert_tp) * (pins.expert_tp - 1) >= experts.width:
            raise PlanError(f"expert_tp={pins.expert_tp} is too many for experts of width {experts.width}.")
        if pins.pp and pins.ep and (room := self.work.gpus // pins.pp // pins.dp_replicate) % pins.ep:
            raise PlanError(
                f"ep={pins.ep} does not divide dp x cp x tp = {room}. Use {nearest('ep', pins.ep, divisors(room))}."
            )
        if (pins.pp or 1) * (pins.chunks or 1) > MAX_STAGES:
            raise PlanError(
                f"pp x chunks = {pins.pp or 1} x {pins.chunks} is over the limit of {MAX_STAGES:,} stages."
            )
        if pins.schedule:
            schedules.layout(pins.schedule, pins.pp or 2, pins.chunks)

    def _sizes(self, name: str, room: int, most: int) -> list[int]:
        if (pinned := getattr(self.pins, name)) is not None:
            return [pinned] * (room % pinned == 0)
        return [1] if name in dict(self.shape.refused) else [n for n in divisors(room) if n <= max(most, 1)]

    def _meshes(self, strict: bool) -> Iterator[Layout]:
        """Unless `strict`, also with data ranks of unequal rows, and with tp and cp that cannot be fast."""
        work, pins, shape = self.work, self.pins, self.shape
        widest = min(shape.heads, _TP_NODES * work.hardware.gpus_per_node if strict else shape.heads)
        for pp in self._sizes("pp", work.gpus, min(len(shape.blocks), MAX_PP)):
            for tp in self._sizes("tp", work.gpus // pp, widest) if self.schedules(pp) else ():
                for cp in self._sizes(
                    "cp", work.gpus // (pp * tp), work.seq_len // (_CP_TOKENS if strict else 2)
                ):
                    dp = work.gpus // (pp * tp * cp)
                    if pins.dp not in (None, dp) or dp % pins.dp_replicate or dp > work.global_batch:
                        continue
                    if (strict and work.global_batch % dp) or tensor_fault(shape, tp):
                        continue
                    if ceil_div(work.global_batch, dp) >= (pins.micro_batch or 1):
                        for ep in self._experts(dp * cp * tp // pins.dp_replicate):
                            yield Layout(
                                pp, dp, cp, tp, ep, 0, "", 0, 0, "", 0, pins.dp_replicate, pins.expert_tp
                            )

    def _experts(self, room: int) -> list[int]:
        total = self.shape.experts.total if self.shape.experts else 1
        sizes = [] if room % self.pins.expert_tp else self._sizes("ep", room // self.pins.expert_tp, total)
        return [ep for ep in sizes if self.pins.ep or total % ep == 0]

    def batches(self, mesh: Layout) -> Iterator[Layout]:
        """With each size of microbatch, about a doubling apart, and each kind of recomputation."""
        pins, rows, sizes = self.pins, ceil_div(self.work.global_batch, mesh.dp), [1]
        for size in divisors(rows):
            if size >= 1.5 * sizes[-1] or (size == rows > 1):
                sizes.append(size)
        if pins.micro_batch and pins.pp and pins.dp:
            check_counts(stages=mesh.pp * (pins.chunks or 1), microbatches=ceil_div(rows, pins.micro_batch))
        for size, recompute in product([pins.micro_batch] if pins.micro_batch else sizes, RECOMPUTE):
            if pins.recompute in (None, recompute) and mesh.pp * ceil_div(rows, size) <= MAX_FORWARDS:
                yield mesh._replace(micro_batch=size, recompute=recompute, microbatches=ceil_div(rows, size))

    def zeros(self, layout: Layout) -> list[int]:
        if self.pins.zero is not None:
            return [self.pins.zero]
        if layout.stage_ranks == layout.dp_replicate * min(
            layout.tp, layout.ep * layout.expert_tp if self.shape.experts else layout.tp
        ):
            return [0]  # There is nothing to shard over.
        return [0, 1, 2, 3]

    def schedules(self, pp: int) -> list[tuple[str, int]]:
        """Each with its chunks. Unless pinned, the stages are no more than the blocks and the two ends."""
        pins, most, found = self.pins, (len(self.shape.blocks) + 2) // pp, []
        free = pins.schedule is None and pins.chunks is None
        for name in [pins.schedule] if pins.schedule else ["1f1b"] if pp == 1 and free else _SEARCHED:
            counts = sorted({v for v in (*_CHUNKS, most) if 2 <= v <= min(most, _CHUNKS[-1]) and pp > 1}) or [
                2
            ]
            for chunks in [pins.chunks] if pins.chunks or name != "interleaved" else counts:
                natural = 1 if name in ("gpipe", "1f1b", "zb-h1", "zb-h2") else 2
                fits = (
                    chunks in (None, natural)
                    or name == "auto"
                    or (name == "interleaved" and (chunks != 1 or pins.schedule))
                )
                count = chunks or natural
                if (
                    fits
                    and (name != "dualpipe" or pp % 2 == 0)
                    and pp * count <= MAX_STAGES
                    and (count <= most or not free)
                ):
                    found.append((name, count))
        return found
