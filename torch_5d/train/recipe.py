"""The keys of a recipe, as data.

Outside `[torch_5d]`, names, meanings and defaults are torchtitan 0.2's. A released key and its default
stay for ever.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple


class Range(NamedTuple):
    """The values that a number may take: both ends, and `also`."""

    low: float
    high: float = math.inf
    also: int | None = None


Count = Annotated[int, Range(1, 2**31)]
CountOrAll = Annotated[int, Range(1, 2**31, also=-1)]
Natural = Annotated[int, Range(0, 2**31)]
Length = Annotated[int, Range(2, 2**24)]
Amount = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Beta = Annotated[float, Range(0, 0.999999)]
Precision = Literal["bfloat16", "float32"]


@dataclass(frozen=True)
class Job:
    description: str = ""
    dump_folder: str = "./outputs"
    print_config: bool = False


@dataclass(frozen=True)
class Model:
    hf_assets_path: str = ""


@dataclass(frozen=True)
class Optimizer:
    name: Literal["AdamW", "Adam"] = "AdamW"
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
    max_norm: Annotated[float, Range(1e-12)] = 1.0
    dtype: Precision = "float32"
    mixed_precision_param: Precision = "bfloat16"
    mixed_precision_reduce: Literal["float32"] = "float32"


@dataclass(frozen=True)
class Parallelism:
    data_parallel_replicate_degree: Count = 1
    data_parallel_shard_degree: CountOrAll = -1
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    tensor_parallel_degree: Count = 1
    context_parallel_degree: Count = 1
    pipeline_parallel_degree: Count = 1
    pipeline_parallel_schedule: str = "1F1B"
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
    initial_load_in_hf: bool = False
    initial_load_path: str = ""


@dataclass(frozen=True)
class Metrics:
    log_freq: Count = 10
    enable_tensorboard: bool = False
    save_tb_folder: str = "tb"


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
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0


@dataclass(frozen=True)
class Torch5D:
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: Literal["bytes", "bpe"] | None = None
    text_key: str = "text"
    sample_prompt: str = ""
    # Fields of `Plan` for which torchtitan has no key.
    zero: Annotated[int, Range(0, 3)] | None = None
    chunks: Count | None = None
    stage_layers: tuple[Natural, ...] | None = None
    sequence_parallel: bool = True
    context: Literal["ring", "all-gather", "ulysses", "ulysses-ring"] = "ring"


@dataclass(frozen=True)
class Recipe:
    job: Job
    model: Model
    optimizer: Optimizer
    lr_scheduler: LRScheduler
    training: Training
    parallelism: Parallelism
    activation_checkpoint: ActivationCheckpoint
    compile: Compile
    checkpoint: Checkpoint
    metrics: Metrics
    validation: Validation
    debug: Debug
    torch_5d: Torch5D
