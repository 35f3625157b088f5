"""The keys of a recipe, as data.

Outside `[torch_5d]`, names, meanings and defaults are torchtitan 0.2's, except where docs/recipes.md lists a
difference.
"""

import math
from dataclasses import dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict

from torch_5d.config import options


class NumberRange(NamedTuple):
    """The values that a number may take: both ends, and `also`."""

    low: float
    high: float = math.inf
    also: int | None = None


Count = Annotated[int, NumberRange(1, 2**31)]
CountOrAll = Annotated[int, NumberRange(1, 2**31, also=-1)]
Natural = Annotated[int, NumberRange(0, 2**31)]
Length = Annotated[int, NumberRange(2, 2**24)]
Amount = Annotated[float, NumberRange(0)]
Share = Annotated[float, NumberRange(0, 1)]
Beta = Annotated[float, NumberRange(0, 0.999999)]
Precision = Literal["bfloat16", "float32"]


@dataclass(frozen=True)
class JobKeys:
    description: str = ""
    dump_folder: str = "./outputs"
    print_config: bool = False
    save_config_file: str = ""


@dataclass(frozen=True)
class Model:
    name: str = ""
    flavor: str = ""
    hf_assets_path: str = ""


@dataclass(frozen=True)
class Optimizer:
    name: Literal["AdamW", "Adam", "Muon"] = "AdamW"
    lr: Amount = 8e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Amount = 1e-8
    weight_decay: Amount = 0.1
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"


@dataclass(frozen=True)
class LRScheduler:
    warmup_steps: Natural = 200
    total_steps: Count | None = None
    decay_ratio: Share | None = None
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    min_lr_factor: Share = 0.0


@dataclass(frozen=True)
class Training:
    dataset: str = ""
    dataset_path: str = ""
    local_batch_size: Count = 8
    global_batch_size: CountOrAll = -1
    seq_len: Length = 2048
    steps: Count = 10_000
    max_norm: Annotated[float, NumberRange(1e-12)] = 1.0
    dtype: Precision = "float32"
    mixed_precision_param: Precision = "bfloat16"
    mixed_precision_reduce: Literal["float32"] = "float32"
    enable_cpu_offload: bool = False


@dataclass(frozen=True)
class Parallelism:
    data_parallel_replicate_degree: Count = 1
    data_parallel_shard_degree: CountOrAll = -1
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    tensor_parallel_degree: Count = 1
    context_parallel_degree: Count = 1
    pipeline_parallel_degree: Count = 1
    pipeline_parallel_schedule: str = "1F1B"
    pipeline_parallel_schedule_csv: str = ""
    pipeline_parallel_layers_per_stage: Count | None = None
    pipeline_parallel_first_stage_less_layers: Natural | None = None
    pipeline_parallel_last_stage_less_layers: Natural | None = None
    module_fqns_per_model_part: tuple[tuple[str, ...], ...] | None = None
    pipeline_parallel_microbatch_size: Count = 1
    expert_parallel_degree: Count = 1
    expert_tensor_parallel_degree: Count = 1


@dataclass(frozen=True)
class ActivationCheckpoint:
    mode: Literal["selective", "full", "none"] = "selective"


@dataclass(frozen=True)
class Compile:
    enable: bool = False
    components: tuple[Literal["model", "loss"], ...] = ("model", "loss")


@dataclass(frozen=True)
class Checkpoint:
    enable: bool = True
    folder: str = "checkpoint"
    interval: Count = 500
    enable_first_step_checkpoint: bool = False
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    keep_latest_k: Natural = 10
    load_step: Annotated[int, NumberRange(0, 2**31, also=-1)] = -1
    load_only: bool = False
    exclude_from_loading: tuple[Literal["optimizer", "lr_scheduler", "dataloader", "train_state"], ...] = ()
    initial_load_in_hf: bool | None = None  # Must be said where the assets hold weights.
    initial_load_in_hf_quantized: bool = False  # The files say whether they are, so either will do.
    initial_load_path: str = ""
    initial_load_model_only: bool = True
    last_save_in_hf: bool = False
    export_dtype: Literal["float16", "bfloat16", "float32"] | None = None


@dataclass(frozen=True)
class Profiling:
    enable_profiling: bool = False
    save_traces_folder: str = "profile_traces"
    profile_freq: Count = 10
    profiler_warmup: Natural = 3
    profiler_active: Count = 1


@dataclass(frozen=True)
class Comm:
    init_timeout_seconds: Count | None = None
    train_timeout_seconds: Count | None = None


@dataclass(frozen=True)
class Metrics:
    log_freq: Count = 10
    enable_tensorboard: bool = False
    save_tb_folder: str = "tb"
    enable_wandb: bool = False


@dataclass(frozen=True)
class Validation:
    enable: bool = False
    dataset: str = ""
    dataset_path: str = ""
    local_batch_size: Count = 8
    seq_len: Length | None = None
    freq: Count = 10
    steps: CountOrAll = -1


@dataclass(frozen=True)
class Debug:
    seed: Annotated[int, NumberRange(0, 2**63 - 1)] = 0
    deterministic: bool = False
    deterministic_warn_only: bool = False


class MixtureEntry(TypedDict, total=False):
    """One data set of `torch_5d.mixture`. The last four keys replace those of `[torch_5d]` for it."""

    path: str
    dataset: str
    weight: Annotated[float, NumberRange(1e-9, 1e18)]
    dataset_config: str
    dataset_split: str
    text_key: str
    messages_key: str
    image_folder: str


def _plan_key(option: Any) -> tuple[str, Any, Any]:
    kind = options.KINDS[option.name]
    ranged = {options.COUNT: Count, options.CALLS: Natural, options.STAGE: Annotated[int, NumberRange(0, 3)]}
    plain = {"int": int, "float": Amount, "bool": bool, "str": str, "list": tuple[Natural, ...]}
    declared = Literal[kind.choices] if kind.choices else ranged.get(kind, plain[kind.reads])
    return option.name, declared, field(default=option.default)


if TYPE_CHECKING:
    _PlanKeys = options.PlanOptions
else:  # The fields of `Plan` for which torchtitan has no key.
    _own = [x for x in fields(options.PlanOptions) if x.metadata["key"] == ""]
    _PlanKeys = make_dataclass("_PlanKeys", map(_plan_key, _own), frozen=True)


@dataclass(frozen=True)
class Torch5D(_PlanKeys):
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: Literal["bytes", "bpe"] | None = None
    text_key: str = "text"
    sample_prompt: str = ""
    # Data.
    messages_key: str = ""
    dataset_config: str = ""
    dataset_split: str = "train"
    validation_split: str = "validation"
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    shuffle: bool = False
    chat_template: str = ""
    packing: bool | None = None
    mixture: tuple[MixtureEntry, ...] = ()
    image_folder: str = ""
    image_processor: dict[str, Any] = field(default_factory=dict)
    # What is trained.
    lora: dict[str, Any] | None = None
    merge_lora: bool = False
    freeze: tuple[str, ...] = ()
    # Training.
    epochs: Annotated[float, NumberRange(1e-6, 1e6)] | None = None
    muon_momentum: Beta = 0.95
    offload_optimizer: bool = False
    moments_dtype: Literal["bfloat16"] | None = None
    z_loss: Amount = 0.0
    mtp_weight: Amount = 0.0
    no_weight_decay: tuple[str, ...] = ()
    batch_warmup_steps: Natural = 0
    batch_warmup_start: Count | None = None
    batch_warmup_increment: Count | None = None
    max_restarts: Natural = 0
    max_skipped_steps: Natural = 5
    # The published run, for `dry-run` and `plan`.
    gpu: str = ""
    world_size: Count | None = None
    # Fields of `Routing`.
    routing_nodes: Count | None = None
    routing_max_nodes: Count | None = None
    balance_loss: Amount | None = None
    bias_rate: Amount | None = None


@dataclass(frozen=True)
class Recipe:
    job: JobKeys
    model: Model
    optimizer: Optimizer
    lr_scheduler: LRScheduler
    training: Training
    parallelism: Parallelism
    activation_checkpoint: ActivationCheckpoint
    compile: Compile
    checkpoint: Checkpoint
    profiling: Profiling
    comm: Comm
    metrics: Metrics
    validation: Validation
    debug: Debug
    torch_5d: Torch5D
