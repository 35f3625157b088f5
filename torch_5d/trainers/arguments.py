"""What a trainer's arguments mean on a mesh: a field of the plan, or a refusal by name."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import Grid, ranks_per_node
from torch_5d.core.patch import patched
from torch_5d.plan import Plan
from torch_5d.trainers.accelerator import data_groups

_USE_THE_MESH = "The mesh and the plan say how the model is sharded. Leave it out."
_USE_BF16 = "Use bf16=True, which needs no loss scaling."
# Each is refused if it is set.
_REFUSED = {
    "fsdp": _USE_THE_MESH,
    "deepspeed": _USE_THE_MESH,
    "parallelism_config": _USE_THE_MESH,
    "fp16": _USE_BF16,
    "fp16_full_eval": "Evaluation computes as training does. " + _USE_BF16,
    "bf16_full_eval": "Evaluation computes as training does. Use bf16=True.",
    "use_liger_kernel": "A parallel model has fused kernels and a fused loss of its own. Leave it out.",
    "neftune_noise_alpha": "Its noise is scaled by the padded length, which a rank never sees. Leave it out.",
    "auto_find_batch_size": "Ranks cannot go on after one has run out of memory. See `torch-5d plan`.",
    "save_on_each_node": "Ranks write one checkpoint together. Use an output_dir that all nodes share.",
    "enable_jit_checkpoint": "Ranks would see the signal at different steps, and hang. Use save_steps.",
    "debug": "Its hooks would see only shards. The NaN guard names a gradient that is not finite.",
    "use_vllm": "Use a rollout_func, and refresh its sampler from torch_5d.stream_weights(trainer.model).",
    "cast_lm_head_to_fp32": "The head multiplies in the blocks' dtype. Leave it out, or use bf16=False.",
}
ELEMENTWISE = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def check(args: Any, mesh: DeviceMesh) -> None:
    """Raises `PlanError` with every argument that cannot be honoured."""
    if faults := [f"{name}={value!r} is not supported. {way}" for name, value, way in _faults(args, mesh)]:
        raise PlanError("\n".join(faults))


def _faults(args: Any, mesh: DeviceMesh) -> Iterator[tuple[str, Any, str]]:
    for name, way in _REFUSED.items():
        if value := getattr(args, name, None):
            yield name, value, way
    if args.mixed_precision not in ("no", "bf16") and not args.fp16:
        yield "ACCELERATE_MIXED_PRECISION", args.mixed_precision, "Use bf16=True, or Plan(fp8=True)."
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM"):
        if os.environ.get(name, "false").lower() in ("true", "1"):
            yield name, os.environ[name], "Start the ranks with torchrun or `torch-5d launch`."
    if (optim := getattr(args.optim, "value", args.optim)) not in ELEMENTWISE:
        yield "optim", optim, f"It cannot update a shard. Use one of: {', '.join(ELEMENTWISE)}."
    if (every := (args.activation_checkpointing_kwargs or {}).get("every_n_layers", 1)) != 1:
        yield "every_n_layers", every, "Use Plan(recompute='selective') to recompute less."
    if args.use_cpu and mesh.device_type != "cpu":
        yield "use_cpu", True, f"The mesh is on {mesh.device_type}. Use init_mesh(device='cpu')."
    data_ranks, alike = data_groups(mesh).shape
    if data_ranks > 1 and not args.accelerator_config.even_batches:
        yield "even_batches", False, "Every data rank must take part in every step. Leave it out."
    if alike > 1 and args.accelerator_config.dispatch_batches:
        yield "dispatch_batches", True, "Under pp, cp or tp each rank reads its data itself. Leave it out."
    if alike > 1 and args.train_sampling_strategy == "batch_rebalance":
        yield (
            "train_sampling_strategy",
            "batch_rebalance",
            "It takes every rank for a data rank. Leave it out.",
        )
    if alike > 1 and args.dataloader_num_workers > 1 and not args.dataloader_in_order:
        yield "dataloader_in_order", False, "Under pp, cp or tp ranks must read the same batch. Leave it out."


def join_ranks(args: Any, mesh: DeviceMesh) -> None:
    """Without `use_cpu` or torchrun's variables, accelerate takes each CPU rank for a job of its own."""
    rank, size, per_node = dist.get_rank(), dist.get_world_size(), ranks_per_node()
    if args.world_size != size or args.device.type != mesh.device_type:
        args.use_cpu = mesh.device_type == "cpu"
        args.dataloader_pin_memory &= not args.use_cpu
        own: dict[str, object] = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % per_node}
        own |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "localhost"}  # Asked for, though not used.
        vars(args).pop("_setup_devices", None)
        with patched((os.environ, name, os.environ.get(name, str(x))) for name, x in own.items()):
            _ = args.device
    args._n_gpu = min(args.n_gpu, 1)  # A world of one uses one GPU, however many it sees.


def planned(args: Any, plan: Plan | None) -> Plan:
    """`plan`, with what the arguments ask for wherever it has left its default."""
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}, not a Plan.")
    options = args.activation_checkpointing_kwargs or {}
    recompute = "selective" if options.get("selective") else "full"
    asked = {
        "param_dtype": torch.bfloat16 if args.mixed_precision == "bf16" else None,
        "recompute": recompute if args.activation_checkpointing else "none",
        "offload_activations": bool(options.get("offload") or getattr(args, "activation_offloading", False)),
        "compile": bool(args.torch_compile),
        "seed": args.seed,
    }
    plan, default = plan or Plan(), Plan()
    return dataclasses.replace(
        plan, **{name: x for name, x in asked.items() if getattr(plan, name) == getattr(default, name)}
    )


def check_whole_logits(mesh: DeviceMesh, wanted: dict[str, Any]) -> None:
    """`wanted` are arguments that read a language model's logits."""
    if (pp := Grid(mesh).sizes["pp"]) > 1 and (names := [name for name, x in wanted.items() if x]):
        raise PlanError(
            f"{names[0]} is not supported with pp={pp}. It needs whole logits, which a pipeline never makes. "
            "Leave it out, or use pp=1."
        )
