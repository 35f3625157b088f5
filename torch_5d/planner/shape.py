"""A model as the planner sees it: sizes, and no weights."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple


class Tuning(NamedTuple):
    """What is frozen in a block, and its LoRA adapters."""

    frozen: float = 0.0  # the share of its own dense parameters
    frozen_experts: float = 0.0
    ranks: tuple[int, ...] = ()  # of the adapter on each linear layer, or 0
    dropout: bool = False  # before each adapter
    other: int = 0  # parameters of adapters on anything else


class Recurrent(NamedTuple):
    """A gated delta net, a Mamba layer or a short convolution, by the numbers that it makes for a token."""

    projected: int
    convolved: int
    width: int  # of its result
    state: int  # numbers of its state for each of those


class TowerShape(NamedTuple):
    parameters: int = 0
    multiplications: float = 0.0  # for an image token, in the forward pass
    saved: float = 0.0  # numbers for one
    trains: bool = False


class Block(NamedTuple):
    sparse: bool = False  # whether it has experts in place of its MLP
    window: int | None = None
    tuning: Tuning = Tuning()
    attends: bool = True
    recurrent: Recurrent | None = None
    feeds: bool = True  # whether it has an MLP or experts


class ExpertShape(NamedTuple):
    total: int
    chosen: int  # by each token
    width: int
    shared: int = 0  # the width of the experts that every token takes
    nodes: int = 1  # routing's groups of experts
    max_nodes: int = 1
    wide_router: bool = False  # whether the router works on fp32 copies


class Latent(NamedTuple):
    """The ranks of multi-head latent attention. `query` is 0 if queries are not compressed."""

    query: int
    kv: int
    rotary: int


class Linear(NamedTuple):
    """One tensor rank's part of a linear layer. A "whole" one is not cut."""

    inputs: int
    outputs: int
    cut: Literal["column", "row", "whole"]
    bias: bool = False

    @property
    def parameters(self) -> int:
        return (self.inputs + self.bias) * self.outputs


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    name: str
    blocks: tuple[Block, ...]
    hidden: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    ffn: int
    vocabulary: int
    gated: bool = True
    tied: bool = False
    positions: int = 0  # rows of a learned table
    norm: Literal["rms", "rms-fp32", "layer", "layer-fp32"] = "rms"
    norms: int = 2  # in a block
    head_norms: bool = False  # on queries and keys
    biases: tuple[str, ...] = ()  # of "qkv", "out" and "mlp"
    fused: bool = False  # whether queries, keys and values come from one layer
    activation: str = "silu"
    fused_kernels: bool = False  # whether its RMS norms and SwiGLU run on our fused functions
    adds_mlp: bool = False  # whether a block only adds its MLP's result to the residual
    dropout: bool = False  # on a block's two residuals
    dropped_scores: bool = False  # dropout keeps attention off the fused kernels
    capped_scores: bool = False  # so does a soft cap, except in 16 bits on a GPU
    capped_logits: bool = False
    experts: ExpertShape | None = None
    latent: Latent | None = None
    other: int = 0  # a block's parameters beyond those described here
    output_gate: bool = False  # whether attention's result has a gate, which comes with the queries
    tower: TowerShape = field(default_factory=TowerShape)
    predictions: int = 0  # layers of multi-token prediction
    frozen_entry: bool = False
    frozen_head: bool = False
    frozen_bytes: int = 2  # of a frozen weight, which is never widened
    # Dimensions that a search leaves at 1, and why. "dp" stands for any layout.
    refused: tuple[tuple[str, str], ...] = ()

    @cached_property
    def kinds(self) -> Counter[Block]:
        return Counter(self.blocks)

    @property
    def rotary_size(self) -> int:
        return self.latent.rotary if self.latent else self.key_size

    def local_heads(self, tp: int) -> tuple[int, int]:
        """The query and KV heads of the tensor rank that has most."""
        group = self.heads // self.kv_heads
        if self.kv_heads >= tp:
            return group * ceil_div(self.kv_heads, tp), ceil_div(self.kv_heads, tp)
        return ceil_div(group, tp // self.kv_heads), 1

    def attention(self, tp: int) -> list[Linear]:
        (heads, kv_heads), h, bias = self.local_heads(tp), self.hidden, "qkv" in self.biases
        query, out = heads * self.key_size, Linear(heads * self.value_size, h, "row", "out" in self.biases)
        if latent := self.latent:
            both = heads * (self.key_size - latent.rotary + self.value_size)
            down = [Linear(h, n, "whole", bias) for n in (latent.query, latent.kv + latent.rotary) if n]
            return [*down, Linear(latent.query or h, query, "column"), Linear(latent.kv, both, "column"), out]
        widths = [query * (1 + self.output_gate), kv_heads * self.key_size, kv_heads * self.value_size]
        return [*(Linear(h, n, "column", bias) for n in ([sum(widths)] if self.fused else widths)), out]

    def mixer(self, block: Block, tp: int) -> list[Linear]:
        """The layers through which a block's tokens meet."""
        if not (layer := block.recurrent):
            return self.attention(tp) * block.attends
        h, projected, width = self.hidden, ceil_div(layer.projected, tp), ceil_div(layer.width, tp)
        return [*self.attention(tp) * block.attends, Linear(h, projected, "column"), Linear(width, h, "row")]

    @property
    def predictor(self) -> Block:
        """What each layer of multi-token prediction has a copy of."""
        last = next((block for block in reversed(self.blocks) if block.attends), self.blocks[-1])
        return last._replace(tuning=Tuning())

    @property
    def joining_parameters(self) -> int:
        """Such a layer's, besides its block."""
        return 2 * self.hidden**2 + 3 * self.norm_parameters

    def mlp_width(self, block: Block, tp: int) -> int:
        """Of a block's MLP, or of its shared experts."""
        return ceil_div(self.experts.shared if self.experts and block.sparse else self.ffn, tp) * block.feeds

    def mlp(self, block: Block, tp: int) -> list[Linear]:
        if not (width := self.mlp_width(block, tp)):
            return []
        up = Linear(self.hidden, width, "column", "mlp" in self.biases)
        return [up] * (1 + self.gated) + [Linear(width, self.hidden, "row", up.bias)]

    def adapted(self, block: Block, tp: int) -> list[tuple[Linear, int]]:
        """The linear layers that have an adapter, each with its rank."""
        linears = self.mixer(block, tp) + self.mlp(block, tp)
        return [(x, rank) for x, rank in zip(linears, block.tuning.ranks, strict=False) if rank]

    def adapter_parameters(self, block: Block, tp: int = 1) -> int:
        return sum(rank * (x.inputs + x.outputs) for x, rank in self.adapted(block, tp)) + block.tuning.other

    @property
    def norm_parameters(self) -> int:
        return self.hidden * {"layer": 2, "layer-fp32": 0}.get(self.norm, 1)

    def small_parameters(self, block: Block) -> int:
        """A block's norms and router."""
        norms = self.norms * self.norm_parameters + 2 * self.key_size * self.head_norms * block.attends
        latents = self.latent.query + self.latent.kv if self.latent and block.attends else 0
        return norms + latents + (self.experts.total * self.hidden if self.experts and block.sparse else 0)

    def dense_parameters(self, block: Block, tp: int = 1) -> int:
        linears = self.mixer(block, tp) + self.mlp(block, tp)
        return sum(x.parameters for x in linears) + self.small_parameters(block) + self.other // tp

    def expert_parameters(self, block: Block) -> int:
        """Of one routed expert."""
        return 3 * self.hidden * self.experts.width if self.experts and block.sparse else 0

    def active_parameters(self, block: Block) -> int:
        chosen = self.experts.chosen if self.experts else 0
        return self.dense_parameters(block) + chosen * self.expert_parameters(block)

    @cached_property
    def parameters(self) -> int:
        experts = self.experts.total if self.experts else 0
        blocks = sum(
            n * (self.dense_parameters(block) + experts * self.expert_parameters(block))
            for block, n in (*self.kinds.items(), (self.predictor, self.predictions))
        )
        tables = (2 - self.tied) * self.vocabulary + self.positions
        others = self.norm_parameters + self.tower.parameters + self.predictions * self.joining_parameters
        return blocks + tables * self.hidden + others

    @cached_property
    def trained_parameters(self) -> int:
        """With the adapters', which `parameters` leaves out."""
        experts, table = self.experts.total if self.experts else 0, self.vocabulary * self.hidden
        frozen = sum(n * self._frozen(block, experts) for block, n in self.kinds.items())
        frozen += (table + self.positions * self.hidden) * self.frozen_entry
        frozen += (table * (not self.tied) + self.norm_parameters) * self.frozen_head
        frozen += self.tower.parameters * (not self.tower.trains)
        return self.parameters - frozen + sum(n * self.adapter_parameters(x) for x, n in self.kinds.items())

    def _frozen(self, block: Block, experts: int) -> int:
        routed = experts * self.expert_parameters(block) * block.tuning.frozen_experts
        return round(self.dense_parameters(block) * block.tuning.frozen + routed)

    def flops_per_token(self, length: int) -> int:
        """Both passes: 6 for each weight that a token meets (4 if frozen), and attention not halved."""
        both = self.heads * (self.key_size + self.value_size)
        blocks = sum(
            n * (self.active_parameters(block) + both * min(block.window or length, length) * block.attends)
            for block, n in (*self.kinds.items(), (self.predictor, self.predictions))
        )
        chosen, head = self.experts.chosen if self.experts else 0, self.vocabulary * self.hidden
        frozen = sum(n * self._frozen(x, chosen) for x, n in self.kinds.items()) + head * self.frozen_head
        ends = head + self.norm_parameters + self.predictions * (head + self.joining_parameters)
        return 6 * (blocks + ends) - 2 * frozen


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
