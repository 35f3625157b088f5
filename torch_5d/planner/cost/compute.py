"""What each segment costs a rank for a microbatch, before ZeRO and the pipeline: seconds, and bytes sent.

A matmul takes its FLOPs at the matmul rate plus its operands at the memory's, so small ones are slow.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch_5d.core.errors import divisors
from torch_5d.planner.cost import dispatch, formulas, sizes
from torch_5d.planner.cost.links import Group, Links
from torch_5d.planner.layout import Slice, Workload
from torch_5d.planner.shape import Block, ceil_div

QUERY_TILE = 128  # queries for which a kernel reads the keys and values once. A group of heads shares them
TENSOR_HOST, ZERO3_HOST = 1.5, 1.9  # times the host's time for a block that sends nothing
ADAPTER_PASSES = 5  # over a layer's result, to scale an adapter's and add it
LENT_FROM = 8192  # tokens of a row, past which a GPU lends heads to another data rank
ATTENTION_BACKWARD = 2.5  # times its forward pass, since it computes the scores again


class MemoryPasses(NamedTuple):
    """How often a forward pass reads or writes a tensor of each width."""

    norm: int
    rotary: int
    gated: int
    loss: int  # over logits, to find the loss and turn them into its gradient
    backward: float  # times the forward pass
    residual: int = 3
    ungated: int = 2


FUSED, UNFUSED = MemoryPasses(2, 2, 3, 3, 1.5), MemoryPasses(7, 9, 5, 4, 2.0)


class Passes(NamedTuple):
    """Seconds in F, I and W. Recomputation is part of I."""

    forward: float = 0.0
    input: float = 0.0
    weight: float = 0.0


def added(passes: Iterable[Passes]) -> Passes:
    return Passes(*map(sum, zip(*passes, strict=True)))


class Cost(NamedTuple):
    seconds: dict[str, Passes]  # "compute", and what each dimension adds to it
    sent: dict[str, float]


class Pricer:
    def __init__(self, work: Workload, part: Slice, links: Links) -> None:
        self.work, self.part, self.links = work, part, links
        self.shape, self.hardware = work.shape, work.hardware
        (self.tokens, self.own), (_, self.c, self.r) = part.tokens(work), work.widths
        self.again = part.recompute == "full"
        self.passes = FUSED if work.fuses else UNFUSED

    def _memory(self, size: float) -> float:
        return size / (self.hardware.memory_gb_per_s * 1e9)

    def _light(self, size: float) -> float:
        return size / (self.hardware.elementwise_gb_per_s * 1e9)

    def _launched(self, seconds: float, thirds: int) -> float:
        """A GPU computes while the host starts a block's next operators. A CPU does both in turn."""
        host = self.hardware.block_us * 1e-6 * thirds / 3
        if self.hardware.backend == "gloo":
            return seconds + host
        return max(seconds, host * (TENSOR_HOST if self.part.tp > 1 else 1))

    def _matmuls(self, rows: float, inputs: int, outputs: int, matrices: int = 1) -> tuple[float, float]:
        """The seconds of a product with the weights, and of the one that adds to their gradient."""
        weights = inputs * outputs * matrices
        one = 2 * rows * inputs * outputs / (self.hardware.matmul_tflops * 1e12)
        one += self._memory(self.c * (rows * (inputs + outputs) + weights))
        return one, max(one, self._memory(2 * self.r * weights))

    def _tensor(self, forward: int, backward: int, beside: float) -> tuple[Passes, float]:
        """Gathers or scatters of the hidden state. Two of them are one all-reduce."""
        sent = formulas.all_gather(self.tokens * self.shape.hidden * self.c, self.part.tp)
        one = self.links.seconds("all_gather", sent, Group(self.part.tp, 1))
        one -= self.hardware.tp_overlap * min(one, beside / max(forward, 1))
        return Passes(forward * one, backward * one), (forward + backward) * sent

    def entry(self) -> Cost:
        moved = self._light(self.tokens * self.shape.hidden * (2 * self.c + self.r))
        count = 1 if self.work.sequence_parallel else 2
        tensor, sent = self._tensor(count, count, 0.0)
        tower, images = self.shape.tower, self.tokens / self.part.tp * (self.work.image_share or 0)
        seeing = 2 * images * tower.multiplications / (self.hardware.matmul_tflops * 1e12)
        backward = seeing * tower.trains * (2 + (self.part.recompute != "none"))
        return Cost({"compute": Passes(moved + seeing, moved + backward), "tp": tensor}, {"tp": sent})

    def head(self) -> Cost:
        """The fused loss does all its work in I, and multi-token prediction all but its weight gradients."""
        loss, depth = self._loss(), self.shape.predictions
        if not depth:
            return loss
        block = Pricer(self.work, self.part._replace(recompute="none"), self.links).block(
            self.shape.predictor
        )
        one, weight = self._matmuls(self.own, 2 * self.shape.hidden, self.shape.hidden)
        late = {cause: Passes(0.0, f + i, w) for cause, (f, i, w) in block.seconds.items()}
        late["compute"] = added([late["compute"], Passes(0.0, 2 * one, weight)])
        seconds = {
            k: added([loss.seconds.get(k, Passes())] * (1 + depth) + [x] * depth) for k, x in late.items()
        }
        return Cost(
            seconds, {k: loss.sent.get(k, 0) * (1 + depth) + x * depth for k, x in block.sent.items()}
        )

    def _loss(self) -> Cost:
        h, entries, tp = self.shape.hidden, ceil_div(self.shape.vocabulary, self.part.tp), self.part.tp
        one, weight = self._matmuls(self.tokens, h, entries)
        in_place = self.work.fuses and not self.work.whole_logits
        moved: float = self.tokens * entries * (FUSED.loss * self.c if in_place else UNFUSED.loss * 4)
        moved += (1 + self.passes.backward) * self.passes.norm * self.c * self.own * h
        tensor, sent = self._tensor(0, 2 * self.work.sequence_parallel, 0.0)
        shared = 4 * self.tokens * (tp - 1) * (entries if self.work.whole_logits else 2)
        if self.work.whole_logits:
            moved *= 2 * tp
            tensor = Passes(input=tensor.input + self.links.seconds("all_gather", shared, Group(tp, 1)))
        compute = Passes(input=2 * one + weight * (not self.shape.frozen_head) + self._light(moved))
        return Cost({"compute": compute, "tp": tensor}, {"tp": sent + shared})

    def block(self, kind: Block) -> Cost:
        part, mlp, gathers = self.part, self.shape.mlp(kind, self.part.tp), self.work.sequence_parallel
        (matmuls, weights), attention = self._products(kind), self._attention(kind)
        light, operators = self._light(self._elementwise(kind) * self.c), 1 + kind.sparse
        forward = self._launched(matmuls + attention + light, operators)
        tiled = sizes.tiles(self.work, part, kind)
        # A tile is computed again in its backward pass. Under full recomputation that may be the only time.
        retiled = (tiled.mlp or tiled.experts) and not tiled.free
        redone = {"none": 0.0, "selective": self._launched(light, operators), "full": forward}[part.recompute]
        redone += retiled * self._products(kind, attention=False)[0]
        backward = self._launched(
            matmuls + weights + ATTENTION_BACKWARD * attention + self.passes.backward * light, 2 * operators
        )
        slowest = self.hardware.slowest(self.work.gpus)
        compute = Passes(*(slowest * x for x in (forward, backward - weights + redone, weights)))
        # Selective checkpointing saves a region's summed result, and not its gathered input.
        count, rejoined = (
            2 * bool(self.shape.mixer(kind, 1)) + 2 * bool(mlp),
            int(kind.sparse and not gathers),
        )
        again = {"none": 0, "selective": count // 2 * gathers + rejoined, "full": count + rejoined}
        parts = {"tp": self._tensor(count + rejoined, count + rejoined + again[part.recompute], matmuls)}
        if part.cp > 1 and (kind.attends or kind.recurrent):
            parts["cp"] = self._context(kind, attention) if kind.attends else self._trade(kind)
        if kind.sparse and part.dispatch.ranks > 1:
            parts["ep"] = self._dispatch()
        seconds = {"compute": compute} | {dimension: passes for dimension, (passes, _) in parts.items()}
        return Cost(seconds, {dimension: sent for dimension, (_, sent) in parts.items()})

    def _products(self, kind: Block, attention: bool = True) -> tuple[float, float]:
        """As `_matmuls`, for all of a block's weights."""
        shape, tp, h = self.shape, self.part.tp, self.shape.hidden
        each = [
            self._matmuls(self.tokens, x.inputs, x.outputs)
            for x in shape.mixer(kind, tp) * attention + shape.mlp(kind, tp)
        ]
        if shape.other:
            each.append(self._matmuls(self.tokens, shape.other // tp // h, h))
        each = [(one, weight * (1 - kind.tuning.frozen)) for one, weight in each]
        for x, rank in shape.adapted(kind, tp):
            each += [self._matmuls(self.tokens, x.inputs, rank), self._matmuls(self.tokens, rank, x.outputs)]
        if layer := kind.recurrent:  # Its scan reads and writes the state, in chunks.
            each.append(
                (3 * self._matmuls(self.tokens, layer.state or 1, layer.width // tp)[0] * attention, 0.0)
            )
        if kind.sparse and shape.experts:
            flow, trained = dispatch.flow(self.work, self.part), 1 - kind.tuning.frozen_experts
            routed = (self._matmuls(flow.pairs, h, n * flow.width, flow.experts) for n in (2, 1))
            each += [(one, weight * trained) for one, weight in routed]
            each.append(self._matmuls(self.own, h, shape.experts.total))
        return sum(one for one, _ in each), sum(weight for _, weight in each)

    def _elementwise(self, kind: Block) -> float:
        """The numbers that a block's forward pass reads and writes outside matmuls and attention."""
        shape, tp, h, passes = self.shape, self.part.tp, self.shape.hidden, self.passes
        rotated = sum(shape.local_heads(tp)) * shape.key_size * kind.attends
        mlp = shape.mlp_width(kind, tp) * (passes.gated if shape.gated else passes.ungated)
        moved: float = self.own * h * (shape.norms * passes.norm + 2 * passes.residual)
        moved += self.tokens * (rotated * (passes.rotary + passes.norm * shape.head_norms) + mlp)
        moved += self.tokens * sum(ADAPTER_PASSES * x.outputs for x, _ in shape.adapted(kind, tp))
        if layer := kind.recurrent:
            moved += self.tokens * (3 * layer.convolved + (passes.norm + 2) * layer.width) / tp
        if kind.sparse:
            flow = dispatch.flow(self.work, self.part)
            moved += flow.pairs * (3 * h + (passes.gated + 2) * flow.width) + 3 * h * sum(flow.hops)
        return moved

    def _attention(self, kind: Block) -> float:
        shape, length, seen = self.shape, self.work.seq_len, self.work.keys_seen(kind.window)
        heads, kv_heads = shape.local_heads(self.part.tp)
        # Repacking evens out the ranks, unless rows are too short to be worth lending heads for.
        if self.work.documents and not (self.work.repack and length > LENT_FROM):
            ranks = self.work.gpus // (self.part.tp * (self.part.cp if self.work.repack else 1))
            seen *= self.work.documents.busiest(kind.window or length, ranks, self.part.micro_batch)
        met = self.tokens * seen * (shape.key_size + shape.value_size) * kind.attends
        streamed = self._memory(met * kv_heads * self.c / QUERY_TILE)
        varlen = self.work.packed or (kind.window or length) < length
        rate = self.hardware.attention_tflops * (self.hardware.varlen_share if varlen else 1.0)
        return 2 * met * heads / (rate * 1e12) + streamed

    def _context(self, kind: Block, attention: float) -> tuple[Passes, float]:
        shape, links, (cp, tp, *_), context = self.shape, self.links, self.part, self.work.context
        (heads, kv_heads), group = shape.local_heads(tp), Group(cp, tp)
        both = self.tokens * self.c * (shape.key_size + shape.value_size)
        expanding = 0.0  # Each rank makes keys and values from the latents of the others.
        if shape.latent and (latent := self.work.sent_latent(cp)):
            both, kv_heads = self.tokens * self.c * latent, 1
            made = heads * (shape.key_size - shape.rotary_size + shape.value_size)
            expanding = 0.75 * (cp - 1) * self._matmuls(self.tokens, shape.latent.kv, made)[0]
        expansions = Passes(expanding, expanding * (3 + self.again))
        if context == "all-gather":
            gathered, wide = (cp - 1) * both * kv_heads, max(4 / self.c, 1)
            one = links.seconds("all_gather", gathered, group)
            passes = Passes(one + expansions.forward, one * (1 + wide + self.again) + expansions.input)
            return passes, gathered * (2 + wide + self.again)
        per_node = max(self.hardware.gpus_per_node // tp, 1)
        inner = {"ring": 1, "ulysses": cp}.get(context) or max(d for d in divisors(cp) if d <= per_node)
        traded = formulas.all_gather(both * (heads + max(kv_heads, inner)), inner)
        trade = 2 * links.seconds("all_to_all", traded / 2, Group(inner, tp))
        # In zig-zag order the last rank lends all its keys, and borrows half of each other rank's.
        turns, keys = cp // inner - 1, float(both * max(kv_heads, inner))
        if kind.window and turns:
            keys *= min(1.0, kind.window * min(turns, 2) / (turns * inner * self.part.length(self.work)))
        ring = turns * links.seconds("send", keys, Group(turns + 1, tp * inner))
        # Each turn's result is added to a sum in fp32, and so is its gradient.
        merging = self._memory((turns + bool(turns)) * self.tokens * heads * shape.value_size * (self.c + 8))
        forward = trade + merging + links.unhidden(ring, attention)
        backward = trade + merging + links.unhidden(2 * ring, ATTENTION_BACKWARD * attention)
        if turns and self.hardware.backend == "gloo":  # A turn takes half as many operators as a block.
            forward, backward = (
                x + self._launched(0, n * (turns + 1)) / 2 for x, n in ((forward, 1), (backward, 2))
            )
        backward += forward * self.again
        sent = traded * (2 + self.again) + turns * keys * (2.5 + self.again)
        return Passes(forward + expansions.forward, backward + expansions.input), sent

    def _trade(self, kind: Block) -> tuple[Passes, float]:
        """A scan trades its tokens for heads and back, also when it is recomputed. A convolution does not."""
        assert kind.recurrent is not None
        layer, (cp, tp, *_), again = kind.recurrent, self.part, self.part.recompute != "none"
        sent = self.tokens * self.c * (layer.convolved + layer.width) / tp * (cp - 1) / cp * bool(layer.state)
        one = 2 * self.links.seconds("all_to_all", sent / 2, Group(cp, tp))
        return Passes(one, one * (1 + again)), sent * (2 + again)

    def _dispatch(self) -> tuple[Passes, float]:
        """There and back. Each row's experts and their weights ride with it on the way there."""
        assert self.shape.experts is not None
        flow, group, per_node = (
            dispatch.flow(self.work, self.part),
            self.part.dispatch,
            self.hardware.gpus_per_node,
        )
        row = self.shape.hidden * self.c + 4 * self.shape.experts.chosen
        crossing = [1.0, 0.0] if len(flow.sent) > 1 else [max(1 - (per_node - 1) / group.ranks, 0.5)]
        ways = zip(flow.sent, crossing, strict=True)
        one = 2 * sum(self.links.seconds("all_to_all", rows * row, group, far) for rows, far in ways)
        one += self.links.seconds("all_to_all", 1, group)  # the counts
        return Passes(one, one * (1 + self.again)), 2 * sum(flow.sent) * row * (2 + self.again)
