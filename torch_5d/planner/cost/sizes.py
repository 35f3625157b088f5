"""The bytes that each segment keeps for a microbatch: what transformers' blocks save under our layers."""

from typing import NamedTuple

from torch_5d.planner.cost import dispatch
from torch_5d.planner.layout import Slice, Workload
from torch_5d.planner.shape import Block, Linear, ModelShape, ceil_div

# Tensors of an MLP's width that its activation function saves, its result included.
_SAVED = {"gelu_new": 5, "gelu_fast": 8, "gelu_python": 4, "quick_gelu": 3, "relu": 1}
_FUSED = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh")  # in a family with fused kernels
_NORM_BACKWARD = {"rms": 12, "rms-fp32": 12, "layer": 4, "layer-fp32": 8}  # bytes a number, at the most
_CUSTOM = 4  # tensors as large as the logits that cross-entropy with a z-loss needs under autograd
_SMALL_LOGITS = 2**20  # as in the fused loss
_SCORE_TILE = 1024, 2048  # queries and keys, where attention stores its scores


class SegmentSizes(NamedTuple):
    """A segment on one rank. The first four count parameters, and the others bytes."""

    dense: int = 0
    expert: int = 0
    copied: int = 0  # of `dense`, those whose gradients are summed over tp
    spread: int = 0  # what copied KV heads add to that sum, whose buffer has a row for each tensor rank
    held: float = 0.0  # from F until B or I
    graph: float = 0.0  # when its backward pass starts, after any recomputation
    running: float = 0.0  # the most during its I
    moments: tuple[tuple[float, float], ...] = ()  # of a block's B: bytes, and the share of gradients made
    deferred: float = 0.0  # from I until W
    product: float = 0.0  # a weight gradient on its way to the accumulator
    by_experts: float = 0.0  # the part of `deferred` that is theirs
    returning: float = 0.0  # while the gradients of its experts' tokens travel, `by_experts` left out
    logits: float = 0.0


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
    return SegmentSizes(table + positions, copied=positions, running=running)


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
    return SegmentSizes(
        entries * h + shape.norm_parameters,
        copied=shape.norm_parameters,
        held=own * h * c,
        running=running,
        logits=chunk * c if in_place else chunk * (cast + wide + slope) + max(beside),
    )


def block(work: Workload, part: Slice, kind: Block) -> SegmentSizes:
    x = _Block(work, part, kind)
    alive = 2 * x.edge  # Its result and that one's gradient, throughout the backward pass.
    return SegmentSizes(
        x.dense,
        x.routed.parameters,
        *_copied(work.shape, kind, x.attention + x.mlp, part.tp),
        held={"none": x.graph, "selective": x.selective(), "full": x.edge}[part.recompute],
        graph=alive + x.graph,
        running=alive + x.split_peak(),
        moments=tuple((alive + size, share) for size, share in x.moments()),
        deferred=sum(x.operands()),
        product=max(x.product, x.routed.product),
        by_experts=x.routed.deferred,
        returning=alive + x.returning,
    )


class _Block:
    def __init__(self, work: Workload, part: Slice, kind: Block) -> None:
        shape, (tokens, own), (_, c, r) = work.shape, part.tokens(work), work.widths
        self.work, self.part, self.kind, self.shape = work, part, kind, shape
        self.attention, self.mlp = shape.attention(part.tp), shape.mlp(kind, part.tp)
        self.routed = _routed(work, part) if kind.sparse else _Routed()
        self.dense = shape.dense_parameters(kind, part.tp)
        self.product = max(x.inputs * x.outputs for x in self.attention + self.mlp) * c * (c != r)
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
        self.attended = self.entered + row + tokens * _attention(work, part)
        self.normed = self.attended + shape.norms // 2 * norm + mask
        self.mixed = self.normed + bool(self.mlp) * (row + self.wide * saved) + self.routed.graph
        self.graph = self.mixed + max(shape.norms - 1 - shape.norms // 2, 0) * norm + mask
        self.returning = self.mixed - self.routed.graph + self.routed.rows

    def selective(self) -> float:
        (tokens, own), c = self.part.tokens(self.work), self.work.widths[1]
        results = c * sum(x.outputs * (own if x.cut == "row" else tokens) for x in self.attention + self.mlp)
        return self.edge + results + tokens * _attention_results(self.work, self.part) + self.routed.selective

    def operands(self) -> tuple[float, float]:
        """Of attention's W and the MLP's. Columns share their input, and a Row's gradient is gathered."""
        h = self.shape.hidden

        def of(linears: list[Linear]) -> float:
            widths = sum(x.outputs + x.inputs * (x.cut == "row" or x.inputs != h) for x in linears)
            return self.row * (bool(linears) + widths / h)

        return of(self.attention), of(self.mlp) + self.routed.deferred

    def _outside_mlp(self) -> tuple[float, float, float, float]:
        """The backward pass at its start, and then in the MLP's norm, in attention, and in the first norm."""
        inside = _attention_backward(self.work, self.part, self.kind)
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
    return shape.small_parameters(kind) + whole + shared, shared * (tp - 1)


def _lean_norms(shape: ModelShape) -> bool:
    return shape.fused_kernels and shape.norm in ("rms", "rms-fp32")


def _norm(shape: ModelShape, c: int, alias: bool) -> int:
    """Bytes for each number that a norm takes. With `alias`, its input is counted elsewhere."""
    if _lean_norms(shape):
        return c * (not alias)
    kept = {"rms": 4 + c, "rms-fp32": 8, "layer": c, "layer-fp32": 4}[shape.norm]
    return kept - c * (alias and (c == 4 or shape.norm == "layer"))


def _attention(work: Workload, part: Slice) -> int:
    """Bytes that attention saves for a token, after its input."""
    shape, c = work.shape, work.widths[1]
    heads, kv_heads = shape.local_heads(part.tp)
    rotated, values = (heads + kv_heads) * shape.key_size, kv_heads * shape.value_size
    norm = _norm(shape, c, alias=False)
    saved = c * (rotated + values) + norm * rotated * shape.head_norms
    if latent := shape.latent:
        # The values are a view of the product that also held the keys.
        saved += c * heads * (shape.key_size - latent.rotary) + (norm + c) * (latent.query + latent.kv)
        saved -= _expanded(work, part) * c
    elif shape.fused and not shape.positions:
        saved += c * rotated
    return saved + heads * (shape.value_size * c * (1 + _trades(work, part)) + 4)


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


def _attention_backward(work: Workload, part: Slice, kind: Block) -> float:
    shape, (tokens, _), c = work.shape, part.tokens(work), work.widths[1]
    (heads, kv_heads), both = shape.local_heads(part.tp), shape.key_size + shape.value_size
    queries, keys = tokens * heads * shape.key_size, tokens * kv_heads * both
    total = c * (tokens * heads * shape.value_size + queries + keys)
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
    return total


def _routed(work: Workload, part: Slice) -> _Routed:
    shape, c, flow = work.shape, work.widths[1], dispatch.flow(work, part)
    experts, h, width, own = shape.experts, shape.hidden, flow.width, part.tokens(work)[1]
    assert experts is not None
    router = 4 * h * (own + experts.total) if experts.wide_router and c < 4 else own * h * c
    saved = h + (5 - (shape.activation == "silu")) * width
    held = router + own * (4 * experts.total + 24 * experts.chosen) + flow.pairs * (c * saved + 36)
    rows = flow.hops[-1] if flow.hops else flow.tokens
    ways = sum(flow.hops) + sum(flow.hops[:-1]) + flow.tokens * bool(flow.hops)
    selective = c * (flow.pairs * 2 * width + h * (rows + ways)) + 8 * experts.chosen * sum(flow.hops)
    return _Routed(
        flow.experts * 3 * h * width,
        held,
        selective,
        deferred=flow.pairs * c * (2 * h + 3 * width),
        product=flow.experts * 2 * width * h * c,
        working=flow.pairs * c * (h + 3 * width),
        freed=flow.pairs * c * (h + width),
        rows=rows * h * c,
        returned=flow.pairs * h * c,
    )
