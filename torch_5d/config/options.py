"""The options of a plan. `Plan`, the flags, and what a recipe's keys set all come from here."""
# ruff: noqa: RUF009  (`_option` returns a dataclass field)

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeVar, get_args

_T = TypeVar("_T")
Transport = Literal["ring", "all-gather", "ulysses", "ulysses-ring"]
TRANSPORTS, RECOMPUTE = get_args(Transport), ("none", "selective", "full")


class OptionKind(NamedTuple):
    """What a flag reads, which values fit, and what to say of others. `Plan` judges those that need torch."""

    reads: str
    fits: Callable[[Any], bool] = lambda x: True
    way: str = ""
    choices: tuple[str, ...] = ()


WHOLE = OptionKind("int", lambda x: type(x) is int, "Use a whole number.")
COUNT = OptionKind("int", lambda x: type(x) is int and x >= 1, "Use a whole number from 1.")
CALLS = OptionKind("int", lambda x: type(x) is int and x >= 0, "Use a number of calls, or 0 for never.")
STAGE = OptionKind("int", lambda x: type(x) is int and 0 <= x <= 3, "Use 0, 1, 2 or 3.")
HELD = OptionKind(
    "float", lambda x: isinstance(x, int | float) and x > 0, "Use a number of activations above 0."
)
TIME = OptionKind(
    "float", lambda x: type(x) in (int, float) and x > 0, "Use seconds above 0, or float('inf')."
)
SHARE = OptionKind("float", lambda x: type(x) in (int, float) and 0 <= x <= 1, "Use a number from 0 to 1.")
SWITCH = OptionKind("bool", lambda x: type(x) is bool, "Use True or False.")
BLOCKS = OptionKind(
    "list",
    lambda x: isinstance(x, list | tuple) and all(map(CALLS.fits, x)),
    "Use a list with the number of blocks in each stage.",
)
NAME, DTYPE, OBJECT = OptionKind("str"), OptionKind("dtype"), OptionKind("")
CONTEXT, SAVED = NAME._replace(choices=TRANSPORTS), NAME._replace(choices=RECOMPUTE)


def _option(default: _T, kind: OptionKind, meaning: str, key: str | None = "") -> _T:
    """`key` is the recipe's: by default `torch_5d.NAME`, and `None` if no one key sets it."""
    return field(default=default, metadata={"kind": kind, "help": meaning, "key": key})


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    zero: int | None = _option(None, STAGE, "ZeRO stage, 0 to 3")
    microbatches: int | None = _option(None, COUNT, "parts that a batch's rows are cut into", None)
    schedule: str | None = _option(None, NAME, "a pipeline schedule's name", None)
    schedule_depth: int | None = _option(None, COUNT, "microbatches in a round of interleaved")
    schedule_memory: float | None = _option(None, HELD, "activations that a pipeline rank may hold")
    chunks: int | None = _option(None, COUNT, "stages on each pipeline rank")
    stage_layers: Sequence[int] | None = _option(None, BLOCKS, "blocks in each stage")
    image_share: float | None = _option(None, SHARE, "tokens that stand for images, for balancing stages")
    ep: int = _option(
        1, COUNT, "ranks that the experts are spread over", "parallelism.expert_parallel_degree"
    )
    expert_tp: int = _option(
        1, COUNT, "ranks that each expert is cut over", "parallelism.expert_tensor_parallel_degree"
    )
    routing: Any = _option(None, OBJECT, "how tokens choose their experts", None)
    ranks_per_node: int | None = _option(None, COUNT, "for dispatch and ulysses-ring")
    sequence_parallel: bool = _option(True, SWITCH, "under tp, shard norms and residuals along the sequence")
    context: str = _option("ring", CONTEXT, "ring (default), all-gather, ulysses or ulysses-ring")
    recompute: str = _option("none", SAVED, "none, selective or full", "activation_checkpoint.mode")
    offload_activations: bool = _option(False, SWITCH, "saved activations wait in host memory")
    offload_weights: bool = _option(False, SWITCH, "master weights and gradients lie in host memory")
    param_dtype: Any = _option(None, DTYPE, "what blocks compute in", "training.mixed_precision_param")
    master_dtype: Any = _option(None, DTYPE, "what trainable weights are stored in", "training.dtype")
    reduce_dtype: Any = _option("float32", DTYPE, "what gradients sum in", "training.mixed_precision_reduce")
    compile: bool = _option(False, SWITCH, "run each block as one compiled graph", "compile.enable")
    repack: bool = _option(True, SWITCH, "skip padding, share prefixes and balance microbatches")
    seed: int = _option(0, WHOLE, "for deferred init and dropout", "debug.seed")
    timeout: float | None = _option(None, TIME, "seconds that ranks may wait", "comm.train_timeout_seconds")
    compare_every: int | None = _option(None, CALLS, "calls between comparisons of each weight's copies")
    skip_nonfinite: bool = _option(True, SWITCH, "skip a step whose gradient is not finite", None)
    fp8: bool = _option(False, SWITCH, "multiply in fp8 in the blocks' linear layers and experts")


KINDS: dict[str, OptionKind] = {x.name: x.metadata["kind"] for x in fields(PlanOptions)}
HELP: dict[str, str] = {x.name: x.metadata["help"] for x in fields(PlanOptions)}
# What the planner chooses, unless it is pinned.
PINS = {
    "pp": "pipeline ranks",
    "dp": "data ranks",
    "cp": "context ranks",
    "tp": "tensor ranks",
    **{name: HELP[name] for name in ("ep", "zero", "schedule", "chunks")},
    "micro_batch": "sequences in a microbatch",
    "recompute": HELP["recompute"],
}
RECIPE_KEYS: dict[str, str] = {
    x.name: key or f"torch_5d.{x.name}" for x in fields(PlanOptions) if (key := x.metadata["key"]) is not None
}
