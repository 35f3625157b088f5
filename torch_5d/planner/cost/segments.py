"""Each segment's sizes, seconds and bytes under a layout, with what ZeRO adds to them."""

from typing import NamedTuple

from torch_5d.planner.cost import formulas, sizes
from torch_5d.planner.cost.compute import ZERO3_HOST, Cost, Passes, Pricer, added
from torch_5d.planner.cost.links import Group, Links
from torch_5d.planner.cost.sizes import SegmentSizes
from torch_5d.planner.layout import Layout, Slice, Workload
from torch_5d.planner.shape import Block

ENTRY, HEAD = "entry", "head"
Kind = Block | str

OPTIMIZER_PASSES = 10  # over a shard: three to clip its gradient, and seven for a fused Adam


class UnitSize(NamedTuple):
    """Weights that ZeRO gathers and reduces together."""

    parameters: int
    shards: Group
    replicas: Group
    trains: bool = True

    @property
    def shard(self) -> float:
        return self.parameters / self.shards.ranks


class Segment(NamedTuple):
    sizes: SegmentSizes
    units: tuple[UnitSize, ...]
    borrows: bool  # a head that computes with the embedding's unit
    seconds: dict[str, Passes]  # for each microbatch, by cause
    passes: Passes  # their sum
    sent: dict[str, float]  # for each microbatch, by dimension
    sent_once: dict[str, float]
    once: float  # seconds of ZeRO's that a step waits for, if a block beside it hides what it can
    edge: float  # more such seconds, if there is none
    update: float  # the optimizer's seconds

    @property
    def shard(self) -> float:
        return sum(unit.shard for unit in self.units)


Segments = dict[Kind, Segment]


class TransferCost(NamedTuple):
    seconds: float
    sent: float


def units_of(layout: Layout, size: SegmentSizes, apart: bool = False) -> tuple[UnitSize, ...]:
    """If `apart`, the table of tokens comes first, in a unit of its own."""
    trained, last = size.dense - size.frozen, size.copied * apart
    counts = [(trained - last, False, True), (last, False, True), (size.frozen, False, False)]
    counts += [(size.frozen_expert, True, False), (size.expert - size.frozen_expert, True, True)]
    return tuple(UnitSize(count, *layout.copies(expert), trains) for count, expert, trains in counts if count)


class Catalogue:
    """Prices the segments of one workload, and remembers what layouts have in common."""

    def __init__(self, work: Workload) -> None:
        self.work, self.links = work, Links(work.hardware, work.gpus)
        self._sizes: dict[Slice, dict[Kind, SegmentSizes]] = {}
        self._costs: dict[Slice, dict[Kind, Cost]] = {}

    def sizes(self, part: Slice) -> dict[Kind, SegmentSizes]:
        if part not in self._sizes:
            self._sizes[part] = {ENTRY: sizes.entry(self.work, part), HEAD: sizes.head(self.work, part)}
            self._sizes[part] |= {kind: sizes.block(self.work, part, kind) for kind in self.work.shape.kinds}
        return self._sizes[part]

    def costs(self, part: Slice) -> dict[Kind, Cost]:
        if part not in self._costs:
            computed = part._replace(micro_batch=part.micro_batch * self.work.computed)  # type: ignore[arg-type]
            pricer = Pricer(self.work, computed, self.links)
            self._costs[part] = {ENTRY: pricer.entry(), HEAD: pricer.head()}
            self._costs[part] |= {kind: pricer.block(kind) for kind in self.work.shape.kinds}
        return self._costs[part]

    def segments(self, layout: Layout) -> Segments:
        return {kind: self._segment(layout, kind) for kind in self.sizes(layout.slice)}

    def _segment(self, layout: Layout, kind: Kind) -> Segment:
        (w, c, r), shape, unhidden = self.work.widths, self.work.shape, self.links.unhidden
        size, costs = self.sizes(layout.slice)[kind], self.costs(layout.slice)
        borrows = kind == HEAD and shape.tied and layout.joins_ends
        units = units_of(layout, size, apart=kind == ENTRY or (kind == HEAD and shape.tied))[borrows:]
        gather = self._around("all_gather", units_of(layout, size) if layout.zero == 3 else units, c)
        trained = tuple(unit for unit in units if unit.trains)
        scatter, total = self._around("reduce_scatter", trained, r), self._summed(trained)
        copied = self._copied(layout, size)
        # How often each microbatch gathers and scatters. The ends need their weights in only one pass.
        gathers, scatters = (layout.zero == 3) * (1 + isinstance(kind, Block)), int(layout.zero >= 2)
        # Transfers of the embedding and the head run beside a block, as the blocks' own do.
        beside = costs[kind if isinstance(kind, Block) else shape.blocks[-1]].seconds["compute"]
        backward, seconds = beside.input + beside.weight, dict(costs[kind].seconds)
        window = min(self.work.hardware.overlap_microbatches, layout.microbatches)
        free = beside.forward * min(max(window - 1, 0), 1) * (not gathers)  # the next microbatch's
        seconds["dp"] = Passes(
            unhidden(gather.seconds * (gathers > 0), beside.forward),
            unhidden(gather.seconds * (gathers > 1) + scatter.seconds * scatters, backward + free),
        )
        if "ep" in seconds:
            seconds["ep"] = self._dispatch(layout, seconds["ep"], beside)
        first = gather.seconds * (not gathers)
        last = scatter.seconds * (not scatters) + total.seconds + copied.seconds
        once = unhidden(first, window * beside.forward) + unhidden(last, window * backward)
        # FSDP2 copies what it gathers and what it scatters. Weights that it does not hold are cast.
        speed = self.work.hardware.memory_gb_per_s * 1e9
        copy = 2 * sum(unit.parameters for unit in units if unit.shards.ranks > 1) / speed
        recopy = 2 * sum(unit.parameters for unit in trained if unit.shards.ranks > 1) / speed
        f, i, weight = seconds["compute"]
        if gathers > 1 and copy and self.work.hardware.backend != "gloo":
            host = self.work.hardware.block_us * 1e-6 * ZERO3_HOST / 3
            f, i = max(f, host), max(i, 2 * host - weight)
        seconds["compute"] = Passes(
            f + copy * c * (gathers > 0), i + copy * c * (gathers > 1), weight + recopy * r * scatters
        )
        link, shard = self.work.hardware.host_gb_per_s * 1e9, sum(unit.shard for unit in trained)
        update = shard * (OPTIMIZER_PASSES * w + (w + c) * (w != c)) / speed
        if layout.offload_weights:  # A GPU's share of the host's memory is about as fast as its link.
            update = shard * OPTIMIZER_PASSES * w / link
        elif self.work.offload_optimizer:
            update += 2 * shard * self.work.moment_bytes(isinstance(kind, Block)) / link
        if layout.offload_activations or layout.offload_weights:
            seconds["host"] = self._host(layout, size, units, beside)
        return Segment(
            size,
            units,
            borrows,
            seconds,
            passes=added(seconds.values()),
            sent=costs[kind].sent | {"dp": gather.sent * gathers + scatter.sent * scatters},
            sent_once={
                "dp": gather.sent * (not gathers) + scatter.sent * (not scatters) + total.sent,
                "tp": copied.sent,
            },
            once=once + copy * c * (not gathers) + recopy * r * (not scatters),
            edge=first + last - once,
            update=update,
        )

    def _host(
        self, layout: Layout, size: SegmentSizes, units: tuple[UnitSize, ...], beside: Passes
    ) -> Passes:
        """What a microbatch waits for the link, which works both ways at once, and for the copies' reads."""
        (w, _, r), hardware, m = self.work.widths, self.work.hardware, layout.microbatches
        saved = (size.held - size.gathered[0]) * layout.offload_activations * self.work.computed
        split = layout.offload_activations and layout.pp > 1 and not layout.traits.whole_backward
        deferred = (size.deferred - size.gathered[1]) * split * self.work.computed
        held = units if layout.offload_weights else ()
        weights = sum(x.shard * (w if x.trains else self.work.shape.frozen_bytes) for x in held)
        gradients = sum(x.shard * r * x.trains for x in held) / (1 if layout.zero >= 2 else m)
        first, again = (weights, weights) if layout.zero == 3 else (weights / m, 0.0)
        # Out and back, beside the forward pass and beside the backward pass.
        ways = (saved, first), (deferred + gradients, saved + deferred + again + gradients * (m > 1))
        link, speed = hardware.host_gb_per_s * 1e9, hardware.memory_gb_per_s * 1e9
        reads = [sum(way) / speed for way in ways]
        if layout.pp > 1:  # Its passes alternate, and the copies of one run on beside the next.
            late = max(max(map(sum, zip(*ways, strict=True))) / link / sum(beside) - 1, 0.0)
            return added([Passes(*reads), Passes(*(late * x for x in beside))])
        times = beside.forward, beside.input + beside.weight
        return Passes(
            *(x + max(max(way) / link - t, 0.0) for x, way, t in zip(reads, ways, times, strict=True))
        )

    def _around(self, collective: str, units: tuple[UnitSize, ...], width: int) -> TransferCost:
        seconds = total = 0.0
        for unit in units:
            sent = formulas.all_gather(unit.parameters * width, unit.shards.ranks)
            seconds, total = seconds + self.links.seconds(collective, sent, unit.shards), total + sent
        return TransferCost(seconds, total)

    def _summed(self, units: tuple[UnitSize, ...]) -> TransferCost:
        seconds = total = 0.0
        for unit in units:
            sent = formulas.all_reduce(unit.shard * self.work.widths[2], unit.replicas.ranks)
            seconds, total = seconds + self.links.seconds("all_reduce", sent, unit.replicas), total + sent
        return TransferCost(seconds, total)

    def _copied(self, layout: Layout, size: SegmentSizes) -> TransferCost:
        """What summing the weights that tp does not cut adds to their sum over replicas."""
        shards, replicas = layout.copies(expert=False)
        own = size.copied * self.work.widths[2] / shards.ranks
        whole = own + size.spread * self.work.widths[2] / shards.ranks
        sent = formulas.all_reduce(whole, layout.tp * replicas.ranks) - formulas.all_reduce(
            own, replicas.ranks
        )
        return TransferCost(self.links.seconds("all_reduce", sent, Group(layout.tp, 1)), sent)

    def _dispatch(self, layout: Layout, sending: Passes, compute: Passes) -> Passes:
        """A pair hides it under the other microbatch. A whole backward pass has its weight gradients."""
        unhidden = self.links.unhidden
        if layout.traits.paired:
            left = unhidden(sum(sending), sum(compute)) / sum(sending)
            return Passes(sending.forward * left, sending.input * left)
        whole = layout.traits.whole_backward
        return Passes(sending.forward, unhidden(sending.input, compute.weight * whole))
