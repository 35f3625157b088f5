"""torchtitan's own tensor plan, recomputation and FSDP2, around our ring and our dispatch."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.distributed.tensor_parallel import maybe_enable_async_tp
from torchtitan.tools.utils import set_default_dtype

from torch_5d.titan import release, weights
from torch_5d.titan.v0_2 import moe, ring
from torch_5d.titan.v0_2.families import family_of, has_experts


def step_rows(job: Any, dims: Any) -> int:
    rows: int = job.training.global_batch_size
    return rows if rows > 0 else job.training.local_batch_size * dims.dp_replicate * dims.dp_shard


def parallelize(model: Any, dims: Any, job: Any) -> nn.Module:
    """The `parallelize_fn`, which the trainer calls where there is no pipeline."""
    transform([model], dims, job)
    if masks := ring.masks_of(model.model_args, dims, job):
        model.register_forward_pre_hook(lambda _, a, k: (a, masks.added(a, k)), with_kwargs=True)
    return model


def transform(models: list[Any], dims: Any, job: Any) -> None:
    """The ring comes first, since deepseek_v3's tensor plan adds to the module that it replaces."""
    family, args = family_of(job), models[0].model_args
    for model in models:
        if getattr(model, "enable_weight_tying", False):
            # FSDP2 refuses a weight in two units. `init_weights` ties them again.
            model.output.weight = nn.Parameter(torch.empty_like(model.output.weight))
        if ring.is_needed(args, dims):
            ring.apply(model)
        if dims.tp_enabled:
            loss_parallel, tp = not job.parallelism.disable_loss_parallel, dims.get_mesh("tp")
            with warnings.catch_warnings():  # A stage lacks some of the modules that the plan names.
                warnings.filterwarnings("ignore", "Parallelize plan key")
                family.apply_tp(model, tp, loss_parallel, False, cp_enabled=dims.cp_enabled)
            maybe_enable_async_tp(job, tp)
    if has_experts(args):
        moe.apply(models, dims, job, step_rows(job, dims))
    for model in models:
        _recompute_and_compile(model, dims, job)
        if dims.dp_cp_enabled or dims.ep_enabled:
            _shard(model, dims, job)
        if release.device_type() == "cpu" and dims.world_size > 1:
            model.init_weights = partial(_initialise, model, job)


def _recompute_and_compile(model: Any, dims: Any, job: Any) -> None:
    compiles = job.compile.enable and "model" in job.compile.components
    if job.activation_checkpoint.mode != "none":
        kept = set(family_of(job).steps._op_sac_save_list)
        if ring.is_needed(model.model_args, dims):  # It merges its kernels' results in place.
            kept = {op for op in kept if "attention" not in str(op)}
        apply_ac(
            model,
            job.activation_checkpoint,
            model_compile_enabled=compiles,
            op_sac_save_list=kept,
            base_folder=job.job.dump_folder,
        )
    for name, block in list(model.layers.items()) if compiles else ():
        # Not as one graph, as torchtitan does: the ring and the dispatch stay outside it.
        model.layers[name] = torch.compile(block, backend=job.compile.backend)


def _shard(model: Any, dims: Any, job: Any) -> None:
    """Also for replicas alone, where torchtitan's DDP would average gradients that must be summed."""
    training, replicas = job.training, ("dp_replicate",) * dims.dp_replicate_enabled
    meshes = dims._global_meshes  # Its public way has no mesh with a dimension of one.
    experts = (
        {"ep_degree": dims.ep, "edp_mesh": meshes["sparse"][*replicas, "efsdp"]} if dims.ep_enabled else {}
    )
    family_of(job).steps.apply_fsdp(
        model,
        meshes["dense"][*replicas, "fsdp"],
        param_dtype=TORCH_DTYPE_MAP[training.mixed_precision_param if dims.fsdp_enabled else training.dtype],
        reduce_dtype=TORCH_DTYPE_MAP[training.mixed_precision_reduce],
        pp_enabled=dims.pp_enabled,
        cpu_offload=training.enable_cpu_offload,
        reshard_after_forward_policy=job.parallelism.fsdp_reshard_after_forward,
        **experts,
    )
    weights.sum_gradients(model)


def _initialise(model: Any, job: Any, buffer_device: torch.device | None = None) -> None:
    def build() -> nn.Module:
        with torch.device("meta"), set_default_dtype(TORCH_DTYPE_MAP[job.training.dtype]):
            whole = family_of(job).package.get_train_spec().model_cls(model.model_args)
        whole.to_empty(device="cpu").init_weights()
        return whole

    if getattr(model, "enable_weight_tying", False):
        model.output.weight = model.tok_embeddings.weight
    weights.initialise_as_one_process(model, build, job.debug.seed)
