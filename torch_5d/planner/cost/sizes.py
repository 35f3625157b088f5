"""The bytes that each segment keeps for a microbatch: what transformers' blocks save under our layers."""

from typing import NamedTuple

from torch_5d.core import tile_sizes
from torch_5d.planner.cost import dispatch
from torch_5d.planner.layout import Slice, Workload
from torch_5d.planner.shape import Block, Linear, ModelShape, ceil_div

# Tensors of an MLP's width that its activation function saves, its result included.
_SAVED = {"gelu_new": 5, "gelu_fast": 8, "gelu_python": 4, "quick_gelu": 3, "relu": 1}
_FUSED = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh")  # in a family with fused kernels
_NORM_BACKWARD = {"rms": 12, "rms-fp32": 12, "layer": 4, "layer-fp32": 8}  # bytes a number, at the most
_CUSTOM = 4  # tensors as large as the logits that cross-entropy with a z-loss needs under autograd
_GATED_NORM = 20  # bytes a number that a recurrent layer's last norm and gate save
_SMALL_LOGITS = 2**20  # as in the fused loss
_SCORE_TILE = 1024, 2048  # queries and keys, where attention stores its scores


class SegmentSizes(NamedTuple):
    """A segment on one rank. The first six count parameters, and the others bytes."""

    dense: int = 0
    expert: int = 0
    copied: int = 0  # of `dense`, those whose gradients are summed over tp
    spread: int = 0  # what copied KV heads add to that sum, whose buffer has a row for each tensor rank
    frozen: int = 0  # of `dense`
    frozen_expert: int = 0
    forward: float = 0.0  # the most during its F
    held: float = 0.0  # from F until B or I
    graph: float = 0.0  # when its backward pass starts, after any recomputation
    running: float = 0.0  # the most during its I
    moments: tuple[tuple[float, float], ...] = ()  # of a block's B: bytes, and the share of gradients made
    deferred: float = 0.0  # from I until W
    product: float = 0.0  # a weight gradient on its way to the accumulator
    by_experts: float = 0.0  # the part of `deferred` that is theirs
    returning: float = 0.0  # while the gradients of its experts' tokens travel, `by_experts` left out
    logits: float = 0.0
    late: float = 0.0  # the share of the head's gradients that are made after its logits have gone
    gathered: tuple[float, float] = (
        0.0,
        0.0,
    )  # of `held` and of `deferred`, what other tensor ranks have too


class Tiles(NamedTuple):
    """In how many parts a block computes each. 0 is whole."""

    mlp: int
    experts: int
    heads: int
    free: bool  # whether a tile's recomputation takes the place of the block's


def tiles(work: Workload, part: Slice, kind: Block) -> Tiles:
    shape, (tokens, own), c, on_cpu = work.shape, part.tokens(work), work.widths[1], not work.fuses
    free, (heads, kv_heads) = part.recompute == "full" and shape.adds_mlp, shape.local_heads(part.tp)
    wide, queries = tokens * shape.mlp_width(kind, part.tp) * c, tokens * heads * shape.key_size * c
    mlp = tile_sizes.is_tiled(wide, on_cpu, free) and tile_sizes.token_tiles(own, wide // own, on_cpu)
    traders = part.cp if _trades(work, part) else 1
    groups = tile_sizes.is_tiled(queries, on_cpu) and tile_sizes.head_groups(
        queries, heads, kv_heads, traders, on_cpu
    )
    experts = 0
    if kind.sparse and shape.experts:
        flow = dispatch.flow(work, part)
        row = max(shape.hidden, flow.width) * c
        if tile_sizes.is_tiled(
            round(flow.tokens * shape.experts.chosen * part.expert_tp * row), on_cpu, free
        ):
            experts = tile_sizes.token_tiles(round(flow.pairs), row, on_cpu, flow.experts)
    return Tiles(int(mlp), experts, int(groups), free)


class _Routed(NamedTuple):
    """Bytes for a layer's router and experts."""

    parameters: int = 0
    graph: float = 0.0
    selective: float = 0.0
    deferred: float = 0.0
    product: float = 0.0
    working: float = 0.0  # beside `graph`, in the activation function's backward pass
    freed: float = 0.0  # by then, unless weight gradients are deferred
    rows: float = 0.0  # the gradients of the tokens that arrived
    returned: float = 0.0  # those of their copies for each expert


def boundary(work: Workload, part: Slice) -> int:
    """The bytes that one block hands to the next."""
    return part.tokens(work)[1] * work.shape.hidden * work.widths[1]


def entry(work: Workload, part: Slice) -> SegmentSizes:
    shape, (tokens, _), (_, c, r) = work.shape, part.tokens(work), work.widths
    positions = shape.positions * shape.hidden
    table = ceil_div(shape.vocabulary, part.tp) * shape.hidden
    running = tokens * shape.hidden * (c * (1 + (part.tp > 1)) + r * (r != c))
    tower, images = shape.tower, tokens / part.tp * (work.image_share or 0)
    frozen = (table + positions) * shape.frozen_entry + tower.parameters * (not tower.trains)
    saved = images * tower.saved * c * tower.trains
    return SegmentSizes(
        table + positions + tower.parameters,
        copied=positions * (not shape.frozen_entry) + tower.parameters * tower.trains,
        frozen=frozen,
        held=saved * (part.recompute == "none"),
        running=running * (not shape.frozen_entry) + saved,
    )


def head(work: Workload, part: Slice) -> SegmentSizes:
    shape, (tokens, own), (_, c, r) = work.shape, part.tokens(work), work.widths
    h, entries = shape.hidden, ceil_div(shape.vocabulary, part.tp)
    chunks = ceil_div(tokens, max(h, _SMALL_LOGITS // entries))
    chunk, wide, cast = ceil_div(tokens, chunks) * entries, max(c, 4), c * (c < 4)
    slope, later = wide * shape.capped_logits, chunks > 1
    # Beside a chunk's logits: their gradient on its way to 16 bits, or the head's.
    beside = [
        chunk * (slope + cast) - entries * h * r * (not later),
        chunk * cast + entries * h * c * (c != r),
    ]
    beside.append(chunk * wide * part.tp * (_CUSTOM + (part.tp > 1)) * work.whole_logits)
    running = own * h * (c + _norm(shape, c, alias=True)) + 3 * tokens * h * c
    # A GPU's kernels work in the product itself, and its matmul adds to the head's gradient.
    in_place = work.fuses and not work.whole_logits
    plain = SegmentSizes(
        entries * h + shape.norm_parameters,
        copied=shape.norm_parameters * (not shape.frozen_head),
        frozen=(entries * h + shape.norm_parameters) * shape.frozen_head,
        held=own * h * c,
        running=running,
        logits=chunk * c if in_place else chunk * (cast + wide + slope) + max(beside),
    )
    if not (depth := shape.predictions):
        return plain
    # Their blocks run beside the loss, and keep all their activations only until then.
    one, joining = block(work, part._replace(recompute="none"), shape.predictor), shape.joining_parameters
    graphs = depth * (one.held + 7 * own * h * c)
    return plain._replace(
        dense=plain.dense + depth * (one.dense + joining),
        expert=depth * one.expert,
        copied=plain.copied + depth * (one.copied + joining),
        running=running + graphs,
        late=1 - plain.dense / (2 * plain.dense + depth * (one.dense + one.expert + joining)),
        forward=graphs - one.held,
        deferred=depth * one.deferred,
        product=one.product,
    )


def block(work: Workload, part: Slice, kind: Block) -> SegmentSizes:
    x = _Block(work, part, kind)
    alive = 2 * x.edge  # Its result and that one's gradient, throughout the backward pass.
    return SegmentSizes(
        x.dense + work.shape.adapter_parameters(kind, part.tp),
        x.routed.parameters,
        *_copied(work.shape, kind, x.attention + x.mlp, part.tp),
        frozen=round(x.dense * kind.tuning.frozen),
        frozen_expert=round(x.routed.parameters * kind.tuning.frozen_experts),
        forward=x.forward_peak(),
        held={"none": x.graph, "selective": x.selective(), "full": x.edge}[part.recompute],
        graph=alive + x.graph,
        running=alive + x.split_peak(),
        moments=tuple((alive + size, share) for size, share in x.moments()),
        deferred=sum(x.operands()),
        product=max(x.product, x.routed.product),
        by_experts=x.routed.deferred,
        returning=alive + x.returning,
        gathered=x.shared_rows(),
    )


class _Block:
    def __init__(self, work: Workload, part: Slice, kind: Block) -> None:
        shape, (tokens, own), (_, c, r) = work.shape, part.tokens(work), work.widths
        self.work, self.part, self.kind, self.shape = work, part, kind, shape
        self.attention, self.mlp = shape.mixer(kind, part.tp), shape.mlp(kind, part.tp)
        self.adapted = list(zip(self.attention + self.mlp, kind.tuning.ranks, strict=False))
        self.tiles = tiles(work, part, kind)
        self.routed = _routed(work, part, self.tiles.experts) if kind.sparse else _Routed()
        self.dense = shape.dense_parameters(kind, part.tp)
        self.product = max([0, *(x.inputs * x.outputs for x in self.attention + self.mlp)]) * c * (c != r)
        self.product *= not work.fuses  # A GPU's matmul adds it to the accumulator itself.
        # The hidden state between regions and inside one, and a tensor as wide as the MLP.
        self.edge, self.row = edge, row = own * shape.hidden * c, tokens * shape.hidden * c
        self.wide, self.gathered = tokens * shape.mlp_width(kind, part.tp) * c, row * (own < tokens)
        # Where a region's Columns run as one, their input's gradient is one tensor, and no row is reordered.
        self.joint_columns = bool(self.gathered) and shape.fused_kernels and not shape.latent
        self.regrouped = self.gathered * (1 + (part.micro_batch > 1 and not self.joint_columns))
        self.unnorming = own * shape.hidden * (2 * c if _lean_norms(shape) else _NORM_BACKWARD[shape.norm])
        # What the graph holds up to the first norm, attention, the MLP's norm, the MLP, and the end.
        norm, first_norm = (own * shape.hidden * _norm(shape, c, alias) for alias in (False, True))
        mask = shape.dropout * (edge if work.hardware.backend == "gloo" else edge // c)
        self.swiglu = shape.fused_kernels and shape.gated and shape.activation in _FUSED
        unfused = {} if shape.fused_kernels and shape.activation in _FUSED else _SAVED
        saved = unfused.get(shape.activation, 2) + 2 * shape.gated - self.swiglu
        self.in_place = self.swiglu and not (
            work.fuses or shape.fused
        )  # whether gradients replace what it kept
        self.entered = edge + first_norm
        self.attended = self.entered + self._inputs(self.attention) + tokens * _mixing(work, part, kind)
        self.normed = self.attended + shape.norms // 2 * norm + mask
        # A frozen layer keeps no input, and the MLP's last has the only use for one of its saved tensors.
        inner = self._inputs(self.mlp) + self.wide * (saved - (not any(map(self._keeps, self.mlp[-1:]))))
        self.tile = 0.0  # the most that one of the MLP's tiles needs
        if count := self.tiles.mlp:
            self.tile = (inner + 3 * self.wide + 2 * row) / count + self.product
            inner, self.wide = edge, 0
        self.mixed = self.normed + bool(self.mlp) * inner + self.routed.graph
        self.graph = self.mixed + max(shape.norms - 1 - shape.norms // 2, 0) * norm + mask
        self.returning = self.mixed - self.routed.graph + self.routed.rows

    def _rank(self, layer: Linear) -> int:
        """Of its adapter."""
        return next((rank for x, rank in self.adapted if x is layer), 0)

    def _keeps(self, layer: Linear) -> bool:
        """Whether its input is saved."""
        return self.kind.tuning.frozen < 1 or (self._rank(layer) > 0 and not self.kind.tuning.dropout)

    def _inputs(self, linears: list[Linear]) -> float:
        """What a region's layers save of its input, and what their adapters save."""
        tokens, c = self.part.tokens(self.work)[0], self.work.widths[1]
        dropped = self.kind.tuning.dropout * (c + (1 if self.work.fuses else c))
        adapters = sum(c * rank + dropped * x.inputs for x in linears if (rank := self._rank(x)))
        return self.row * any(map(self._keeps, linears[:-1])) + tokens * adapters

    def shared_rows(self) -> tuple[float, float]:
        regions = (1 + bool(self.mlp and not self.tiles.mlp)) * (self.kind.tuning.frozen < 1)
        spared = regions * bool(self.gathered) * (self.row - self.edge)
        return spared * (self.part.recompute == "none"), 2 * spared

    def forward_peak(self) -> float:
        """Without a graph it is attention's, which has its queries and keys before and after rotation."""
        tokens, c = self.part.tokens(self.work)[0], self.work.widths[1]
        rotated = sum(self.shape.local_heads(self.part.tp)) * self.shape.key_size
        return 2 * self.edge + tokens * (_attention(self.work, self.part) + c * rotated) * self.kind.attends

    def selective(self) -> float:
        (tokens, own), c = self.part.tokens(self.work), self.work.widths[1]
        kept = [x for x in self.attention if not self._expands(x)] + self.mlp * (not self.tiles.mlp)
        results = sum(
            (x.outputs * (1 + bool(r := self._rank(x))) + r) * (own if x.cut == "row" else tokens)
            for x in kept
        )
        results = c * results + self.edge * bool(self.tiles.mlp and not self.shape.adds_mlp)
        attended = tokens * _attention_results(self.work, self.part) * self.kind.attends
        return self.edge + results + attended + self.routed.selective

    def _expands(self, layer: Linear) -> bool:
        """Whether it is one of MLA's up-projections, which are recomputed, and wait for no W."""
        return bool(self.shape.latent) and layer.cut == "column" and layer.inputs != self.shape.hidden

    def operands(self) -> tuple[float, float]:
        """Of attention's W and the MLP's. Columns share their input, and a Row's gradient is gathered."""
        h, share = self.shape.hidden, (1 - self.kind.tuning.frozen) / (1 + self.work.fp8)

        def of(linears: list[Linear]) -> float:
            widths = sum(x.outputs + x.inputs * (x.cut == "row" or x.inputs != h) for x in linears)
            return share * self.row * (any(x.cut != "row" for x in linears) + widths / h)

        uncut = [x for x in self.attention if self.shape.latent and x.cut == "whole"]
        waiting = [x for x in self.attention if not (self._expands(x) or x in uncut)]
        return of(waiting), of(self.mlp * (not self.tiles.mlp)) + self.routed.deferred

    def _outside_mlp(self) -> tuple[float, float, float, float]:
        """The backward pass at its start, and then in the MLP's norm, in attention, and in the first norm."""
        inside = _attention_backward(self.work, self.part, self.kind, self.tiles.heads)
        return (
            self.graph + max(self.unnorming * (self.shape.norms > 2), self.regrouped * bool(self.mlp)),
            self.edge + self.normed + self.unnorming,
            self.edge + self.attended + max(inside, self.regrouped - self.gathered),
            2 * self.edge + self.entered + max(self.unnorming, (2 - self.joint_columns) * self.gathered),
        )

    def moments(self) -> list[tuple[float, float]]:
        (start, norming, attending, end), routed, gated = self._outside_mlp(), self.routed, self.shape.gated
        late = 1 - sum(x.parameters for x in self.attention) / (self.dense + routed.parameters)
        # A CPU's SwiGLU needs most in the forward pass, when the block has no result or gradient yet.
        activating = 2 * self.wide - 2 * self.edge * self.in_place
        down = max(self.gathered + self.wide + self.product, activating, routed.working - routed.freed)
        up = (
            self.row * 2 + self.wide * (1 + gated)
            if self.joint_columns
            else self.row * (2 + gated) + self.wide
        )
        up = bool(self.mlp) * (up + self.product)
        if self.tiles.mlp:
            down, up = max(self.edge + self.tile, routed.working - routed.freed), self.edge
        return [
            (start, 0.0),
            (self.mixed + down, late / (2 + gated)),
            (self.normed + up + routed.returned + routed.product, late),
            (max(norming, self.edge + self.attended + self.regrouped), late),
            (attending, (1 + late) / 2),
            (end, 1.0),
        ]

    def split_peak(self) -> float:
        """In an I, which keeps each layer's operands as it passes."""
        (start, norming, attending, end), routed = self._outside_mlp(), self.routed
        by_attention, by_mlp = self.operands()
        addends = 0 if self.joint_columns else 2  # of the input's gradient
        summing = self.normed + self.row * (1 + addends * self.shape.gated) * bool(self.mlp)
        return max(
            start,
            self.mixed + self.edge * bool(self.tile) + self.tile,
            self.mixed
            + self.gathered * bool(self.mlp)
            + max((3 - self.swiglu - self.in_place) * self.wide, routed.working),
            self.returning + routed.deferred + routed.returned,
            by_mlp + max(summing, norming, attending + self.gathered),
            by_mlp
            + by_attention
            + max(end, self.entered + (1 + addends) * self.row + self.gathered * (not self.joint_columns)),
        )


def _copied(shape: ModelShape, kind: Block, linears: list[Linear], tp: int) -> tuple[int, int]:
    whole = sum(
        x.parameters if x.cut == "whole" else x.outputs * (x.bias and x.cut == "row") for x in linears
    )
    shared = sum(x.parameters for x in (linears[:1] if shape.fused else linears[1:3])) * (shape.kv_heads < tp)
    # An adapter's factor on the side that is not cut is whole on every rank.
    factors = sum(rank * (x.outputs if x.cut == "row" else x.inputs) for x, rank in shape.adapted(kind, tp))
    trained = 1 - kind.tuning.frozen
    copied = round(trained * (shape.small_parameters(kind) + whole + shared))
    return copied + factors, round(trained * shared * (tp - 1))


def _lean_norms(shape: ModelShape) -> bool:
    return shape.fused_kernels and shape.norm in ("rms", "rms-fp32")


def _norm(shape: ModelShape, c: int, alias: bool) -> int:
    """Bytes for each number that a norm takes. With `alias`, its input is counted elsewhere."""
    if _lean_norms(shape):
        return c * (not alias)
    kept = {"rms": 4 + c, "rms-fp32": 8, "layer": c, "layer-fp32": 4}[shape.norm]
    return kept - c * (alias and (c == 4 or shape.norm == "layer"))


def _mixing(work: Workload, part: Slice, kind: Block) -> float:
    """Bytes that attention or a recurrent layer saves for a token, after its input."""
    if layer := kind.recurrent:
        c, traded = work.widths[1], (layer.convolved + layer.width) * (part.cp > 1)
        return (c * (layer.projected + 2 * layer.convolved + traded) + _GATED_NORM * layer.width) / part.tp
    return _attention(work, part) * kind.attends


def _attention(work: Workload, part: Slice) -> int:
    """Bytes that attention saves for a token, after its input."""
    shape, c = work.shape, work.widths[1]
    heads, kv_heads = shape.local_heads(part.tp)
    rotated, values = (heads + kv_heads) * shape.key_size, kv_heads * shape.value_size
    norm = _norm(shape, c, alias=False)
    saved = c * (rotated + values) + norm * rotated * shape.head_norms
    if work.fuses and c == 4 and part.cp == 1:  # A GPU's kernel for fp32 takes a KV head for each query head.
        saved += c * (heads - kv_heads) * (shape.key_size + shape.value_size)
    if latent := shape.latent:
        # The values are a view of the product that also held the keys.
        saved += c * heads * (shape.key_size - latent.rotary) + (norm + c) * (latent.query + latent.kv)
        saved -= _expanded(work, part) * c
    elif shape.fused and not shape.positions:
        saved += c * rotated
    return saved + heads * (shape.value_size * c * (1 + _trades(work, part) + 2 * shape.output_gate) + 4)


def _expanded(work: Workload, part: Slice) -> int:
    """Numbers for a token that attention makes from a latent, and does not save."""
    shape = work.shape
    both = 2 * shape.key_size - shape.rotary_size + shape.value_size
    return shape.local_heads(part.tp)[0] * both if work.sent_latent(part.cp) else 0


def _attention_results(work: Workload, part: Slice) -> int:
    """Bytes for a token that selective activation checkpointing saves."""
    shape, c = work.shape, work.widths[1]
    heads, kv_heads = shape.local_heads(part.tp)
    traded = (heads + kv_heads) * (shape.key_size + shape.value_size) * _trades(work, part)
    return heads * (shape.value_size * c + 4) + traded * c


def _trades(work: Workload, part: Slice) -> bool:
    return part.cp > 1 and work.context.startswith("ulysses")


def _attention_backward(work: Workload, part: Slice, kind: Block, groups: int) -> float:
    shape, (tokens, _), c = work.shape, part.tokens(work), work.widths[1]
    if not kind.attends:
        return tokens * 4 * (kind.recurrent.projected if kind.recurrent else 0) / part.tp
    (heads, kv_heads), both = shape.local_heads(part.tp), shape.key_size + shape.value_size
    queries, keys = tokens * heads * shape.key_size, tokens * kv_heads * both
    total = gradients = c * (tokens * heads * shape.value_size + queries + keys)
    windowed = (kind.window or work.seq_len) < work.seq_len and not work.has_varlen
    if part.cp > 1 or work.stores_scores or windowed:
        total += 4 * (queries + keys)
    if work.sent_latent(part.cp):
        total += keys * ((2 * c + 4) * part.cp if work.context == "all-gather" else 2 * c)
    elif part.cp > 1:
        total += keys * ((c + 8) * part.cp if work.context == "all-gather" else 4 + 4 * c)
    if work.stores_scores:
        span = part.length(work) // (1 + (part.cp > 1))
        total += 13 * part.micro_batch * heads * min(span, _SCORE_TILE[0]) * min(span, _SCORE_TILE[1])
    if not groups:
        return total
    # A group has copies of what was saved. Groups that share a KV head sum its gradient in fp32.
    shared = groups > kv_heads or bool(work.sent_latent(part.cp))
    return (
        gradients
        + keys * (4 - c) * shared
        + (total + gradients) * (1 / groups + shared * keys / total / kv_heads)
    )


def _routed(work: Workload, part: Slice, count: int) -> _Routed:
    shape, c, flow = work.shape, work.widths[1], dispatch.flow(work, part)
    experts, h, width, own = shape.experts, shape.hidden, flow.width, part.tokens(work)[1]
    assert experts is not None
    router = 4 * h * (own + experts.total) if (experts.wide_router or work.routing) and c < 4 else own * h * c
    saved = h + (5 - (shape.activation == "silu")) * width
    held = router + own * (4 * experts.total + 24 * experts.chosen) + flow.pairs * (c * saved + 36)
    rows = flow.hops[-1] if flow.hops else flow.tokens
    ways = sum(flow.hops) + sum(flow.hops[:-1]) + flow.tokens * bool(flow.hops)
    selective = c * (flow.pairs * 2 * width + h * (rows + ways)) + 8 * experts.chosen * sum(flow.hops)
    whole = _Routed(
        flow.experts * 3 * h * width,
        held,
        selective,
        deferred=c * (flow.pairs * 3 * width + 2 * h * min(rows, flow.pairs)) / (1 + work.fp8),
        product=flow.experts * 2 * width * h * c,
        working=flow.pairs * c * (h + 3 * width),
        freed=flow.pairs * c * (h + width),
        rows=rows * h * c,
        returned=flow.pairs * h * c,
    )
    if not count:
        return whole
    inner = flow.pairs * (c * saved + 36)
    return whole._replace(
        graph=held - inner + whole.rows,
        selective=selective - c * (flow.pairs * 2 * width + h * rows * shape.adds_mlp),
        deferred=0.0,
        working=(1 + bool(flow.hops)) * whole.rows
        + (inner + whole.working - whole.freed) / count
        + whole.product,
        freed=0.0,
        returned=0.0,
    )
