"""What is to be trained, and one way to lay it over the GPUs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_5d.config.hardware import DTYPE_BYTES, Hardware
from torch_5d.config.options import PlanOptions
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.schedules.entry import ScheduleEntry
from torch_5d.planner.cost.links import Group
from torch_5d.planner.documents import DocumentLengths, pairs
from torch_5d.planner.shape import ModelShape, ceil_div

RESIDENT: dict[str, Any] = {"offload_activations": False, "offload_weights": False}


@dataclass(frozen=True, kw_only=True)
class Workload(PlanOptions):
    """All that a search leaves as it is, with dtypes by name. What it chooses is in a `Layout`."""

    shape: ModelShape
    hardware: Hardware
    gpus: int
    seq_len: int
    global_batch: int
    dtype: str = "float32"  # of the weights that the optimizer sees
    param_dtype: str = "bfloat16"
    whole_logits: bool = False  # whether a `loss_fn` gets each chunk's logits for the whole vocabulary
    offload_optimizer: bool = False
    moments_dtype: str | None = None  # by default the weights'
    muon: bool = False  # whether the blocks' matrices have one moment, and not Adam's two
    packed: bool = False  # whether rows hold several documents
    documents: DocumentLengths | None = None  # if their lengths are known

    @property
    def widths(self) -> tuple[int, int, int]:
        """The bytes of a stored weight, of a number in a block, and of a gradient."""
        return DTYPE_BYTES[self.dtype], DTYPE_BYTES[self.param_dtype], DTYPE_BYTES[self.reduce_dtype]

    @property
    def fuses(self) -> bool:
        """Whether the loss and the element-wise work run on their CUDA kernels."""
        return self.hardware.backend != "gloo"

    @property
    def has_varlen(self) -> bool:
        """Whether a window is one kernel call, and a soft cap is fused."""
        return self.hardware.backend != "gloo" and self.widths[1] == 2

    @property
    def stores_scores(self) -> bool:
        return self.shape.dropped_scores or (self.shape.capped_scores and not self.has_varlen)

    @property
    def computed(self) -> float:
        """The share of the rows' tokens that go through the blocks."""
        return self.documents.filled if self.documents and self.repack else 1.0

    @property
    def document_length(self) -> int:
        """Of the document that the average token lies in."""
        return round(2 * self.documents.keys_seen(self.seq_len)) if self.documents else self.seq_len

    def moment_bytes(self, in_block: bool) -> int:
        """Of the optimizer's state, for each weight."""
        if self.muon and in_block:
            return self.widths[0]
        return 2 * DTYPE_BYTES[self.moments_dtype or self.dtype]

    def keys_seen(self, window: int | None) -> float:
        """By the average token that is computed."""
        window = window or self.seq_len
        if self.documents:
            return self.documents.keys_seen(window) * self.documents.filled / self.computed
        return pairs(self.seq_len, window) / self.seq_len

    def sent_latent(self, cp: int) -> int:
        """The numbers of a token's latent, if that travels in place of its keys and values."""
        latent = self.shape.latent
        return (
            latent.kv + latent.rotary if latent and cp > 1 and self.context in ("ring", "all-gather") else 0
        )


class Slice(NamedTuple):
    """The choices that decide what a block computes and keeps on one rank."""

    cp: int
    tp: int
    ep: int
    expert_tp: int
    micro_batch: int
    recompute: str

    def length(self, work: Workload) -> int:
        """A rank's share of a row, with its padding."""
        multiple = self.tp if work.sequence_parallel else 1
        step = multiple if self.cp == 1 else math.lcm(2, multiple)
        return ceil_div(work.seq_len, self.cp * step) * step

    def tokens(self, work: Workload) -> tuple[int, int]:
        """Of a microbatch: those that attention and MLPs see, and those that a rank holds between them."""
        tokens = self.micro_batch * self.length(work)
        return tokens, tokens // self.tp if work.sequence_parallel else tokens

    @property
    def dispatch(self) -> Group:
        return Group(self.ep * self.expert_tp, 1)


class Layout(NamedTuple):
    """`dp` counts all data ranks. `dp_replicate` is a factor of it, over which ZeRO does not shard."""

    pp: int
    dp: int
    cp: int
    tp: int
    ep: int = 1
    # A search fills these in by turns.
    zero: int = 0
    schedule: str = ""
    chunks: int = 0
    micro_batch: int = 0
    recompute: str = ""
    microbatches: int = 0
    dp_replicate: int = 1
    expert_tp: int = 1
    offload_activations: bool = False
    offload_weights: bool = False

    @property
    def slice(self) -> Slice:
        return Slice(self.cp, self.tp, self.ep, self.expert_tp, self.micro_batch, self.recompute)

    @property
    def stage_ranks(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def traits(self) -> ScheduleEntry:
        """Of its schedule."""
        return registry.entry(self.schedule)

    @property
    def joins_ends(self) -> bool:
        """Whether the embedding and the head are on the same ranks."""
        return self.pp == 1 or self.traits.joins_ends(self.pp, self.chunks or 2)

    def copies(self, expert: bool) -> tuple[Group, Group]:
        """For dense or expert weights: the ranks that ZeRO shards over, and those with the same shard."""
        cut = self.ep * self.expert_tp if expert else self.tp
        pod = self.stage_ranks // self.dp_replicate
        if self.zero == 0:
            return Group(1, cut), Group(self.stage_ranks // cut, cut)
        return Group(pod // cut, cut), Group(self.dp_replicate, pod)
