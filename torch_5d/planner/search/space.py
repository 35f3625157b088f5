"""The layouts that `parallelize` accepts, less those that could not win, and less what the pins rule out."""

import math
from collections.abc import Iterator
from itertools import product

from torch_5d.config.options import RECOMPUTE
from torch_5d.core.errors import PlanError, divisors
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import MAX_FORWARDS
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.search.pins import MAX_PP, MAX_STAGES, Pins, tensor_fault
from torch_5d.planner.shape import ceil_div

_TP_NODES = 4  # the most that a search lets tp span
_CP_TOKENS = 256  # the fewest of a row that it leaves a rank
_CHUNKS = (2, 3, 4, 6, 8, 12, 16)
_MICRO_BATCH, _MICRO_TOKENS = 1024, 2**18  # the most rows of a microbatch, and tokens of it on a rank
_MANY = 8  # sizes of tp or cp, past which it tries only some
# The others must be simulated whole, which is too slow for a search.
SEARCHED = tuple(name for name, entry in registry.SCHEDULES.items() if entry.periodic)


def _thinned(sizes: list[int], ratio: float) -> list[int]:
    kept = sizes[:1]
    for size in sizes:
        kept += [size] * (size >= ratio * kept[-1])
    return kept


class Space:
    """Raises `PlanError` if the pins clash, or leave no layout."""

    def __init__(self, work: Workload, pins: Pins) -> None:
        pins.check(work)
        self.work, self.pins, self.shape = work, pins, work.shape
        self._divisors, self._schedules = divisors(work.gpus), dict[int, list[tuple[str, int]]]()
        self.meshes = list(self._meshes(strict=True)) or list(self._meshes(strict=False))
        if not self.meshes:
            given = ", ".join(f"{k}={v}" for k, v in vars(pins).items() if v != getattr(Pins(), k))
            raise PlanError(
                f"No layout of {work.gpus:,} GPUs runs {work.global_batch:,} sequences of this model"
                f"{f' with {given}' if given else ''}. Each data rank needs a microbatch, tp is at most the "
                f"{self.shape.heads} heads, and ep divides dp x cp x tp. Use fewer GPUs or pins, or a larger "
                "batch."
            )

    def _sizes(self, name: str, room: int, most: int) -> list[int]:
        if (pinned := getattr(self.pins, name)) is not None:
            return [pinned] * (room % pinned == 0)
        most = 1 if name in dict(self.shape.refused) else max(most, 1)
        return [n for n in self._divisors if n <= most and room % n == 0]

    def _meshes(self, strict: bool) -> Iterator[Layout]:
        """Unless `strict`, also with data ranks of unequal rows, and with tp and cp that cannot be fast."""
        work, pins = self.work, self.pins
        widest = _TP_NODES * work.hardware.gpus_per_node if strict else self.shape.heads
        longest = work.seq_len // (_CP_TOKENS if strict else 2)
        tps = [tp for tp in self._sizes("tp", work.gpus, widest) if not tensor_fault(self.shape, tp)]
        if strict and len(tps) > _MANY:
            tps = [tp for tp in tps if self.shape.heads % tp == 0 or work.hardware.gpus_per_node % tp == 0]
        pps = self._sizes("pp", work.gpus, min(len(self.shape.blocks), MAX_PP))
        for pp, tp in product(filter(self.schedules, pps), tps):
            room, left = divmod(work.gpus, pp * tp)
            cps = [
                cp for cp in self._sizes("cp", room, longest) if not left and self._shares(room // cp, strict)
            ]
            for cp in _thinned(cps, 2) if len(cps) > _MANY else cps:
                mesh = Layout(
                    pp, room // cp, cp, tp, dp_replicate=pins.dp_replicate, expert_tp=pins.expert_tp
                )
                yield from (mesh._replace(ep=ep) for ep in self._experts(mesh))

    def _shares(self, dp: int, equally: bool) -> bool:
        """Whether so many data ranks can share the batch."""
        pins, batch = self.pins, self.work.global_batch
        enough = dp <= batch and ceil_div(batch, dp) >= (pins.micro_batch or 1)
        return (
            enough and pins.dp in (None, dp) and dp % pins.dp_replicate == 0 and not (equally and batch % dp)
        )

    def _experts(self, mesh: Layout) -> list[int]:
        room, left = divmod(mesh.stage_ranks // mesh.dp_replicate, mesh.expert_tp)
        total = self.shape.experts.total if self.shape.experts else 1
        return [ep for ep in self._sizes("ep", room, total) if not left and (self.pins.ep or total % ep == 0)]

    def batches(self, mesh: Layout) -> Iterator[Layout]:
        """With each size of microbatch, about a doubling apart, and each kind of recomputation."""
        pins, rows = self.pins, ceil_div(self.work.global_batch, mesh.dp)
        most = max(min(rows, _MICRO_BATCH, _MICRO_TOKENS * mesh.cp // self.work.seq_len), 1)
        sizes = [pins.micro_batch] if pins.micro_batch else [n for n in range(1, most + 1) if rows % n == 0]
        for size, recompute in product(_thinned(sizes, math.sqrt(2)), RECOMPUTE):
            if pins.recompute in (None, recompute) and mesh.pp * ceil_div(rows, size) <= MAX_FORWARDS:
                yield mesh._replace(micro_batch=size, recompute=recompute, microbatches=ceil_div(rows, size))

    def zeros(self, layout: Layout) -> list[int]:
        if self.pins.zero is not None:
            return [self.pins.zero]
        kinds = (False, True) if self.shape.experts else (False,)
        shards = max(layout._replace(zero=1).copies(expert)[0].ranks for expert in kinds)
        return [0, 1, 2, 3] if shards > 1 else [0]

    def offloads(self, layout: Layout) -> list[Layout]:
        """With nothing on the host, then its activations, its weights, and both, as far as pins allow."""
        free = self.work.hardware.host_gib > 0 and not self.pins.complete
        pinned = self.pins.offload_weights, self.pins.offload_activations
        choices = product(*((False, True)[: 1 + free] if pin is None else (pin,) for pin in pinned))
        return [layout._replace(offload_weights=a, offload_activations=b) for a, b in choices]

    def schedules(self, pp: int) -> list[tuple[str, int]]:
        """Each with its chunks."""
        if pp not in self._schedules:
            pinned = self.pins.schedule
            names = [pinned] if pinned else SEARCHED if pp > 1 or (self.pins.chunks or 1) > 1 else ["1f1b"]
            self._schedules[pp] = [(name, chunks) for name in names for chunks in self._chunks(name, pp)]
        return self._schedules[pp]

    def _chunks(self, name: str, pp: int) -> list[int]:
        """Unless the pins ask for them, the stages are no more than the blocks and the two ends."""
        pins, most = self.pins, (len(self.shape.blocks) + 2) // pp
        entry = registry.entry(name)
        tries_chunks = entry.any_chunks and entry.periodic
        if tries_chunks and pins.chunks is None:
            counts = sorted({v for v in (*_CHUNKS, most) if 2 <= v <= min(most, _CHUNKS[-1]) and pp > 1})
            return counts or [2] * bool(pins.schedule)
        if tries_chunks and pins.chunks == 1 and not pins.schedule:
            return []
        try:
            placement = registry.layout(name, pp, pins.chunks)
        except PlanError:
            return []
        chunks = sum(0 in holders for holders in placement)
        wanted = pins.schedule or pins.chunks or len(placement) <= max(most, 1) * pp
        return [chunks] if wanted and len(placement) <= MAX_STAGES else []
