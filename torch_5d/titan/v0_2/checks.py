"""Fits a flavor's arguments to the job, and refuses what would not compute what one process computes."""

from typing import Any

from torchtitan.tools.logging import logger

from torch_5d.core.errors import PlanError, divisors, nearest
from torch_5d.core.mesh import fit
from torch_5d.recipe.settings import degrees_of
from torch_5d.titan import release
from torch_5d.titan.settings import ROUTING
from torch_5d.titan.v0_2 import moe, pipeline
from torch_5d.titan.v0_2.families import data_sections, has_experts, settings_of


def fit_arguments(args: Any, job: Any, world_size: int) -> None:
    """Takes the place of `args.update_from_config`."""
    settings, mesh = settings_of(job), fit(degrees_of(job), world_size)
    settings.check()
    if args.attn_type == "sdpa":
        args.attn_mask_type = "causal"  # torchtitan reads it only for other kinds.
    elif mesh["cp"] > 1 or release.device_type() == "cpu":
        args.attn_type = "sdpa"  # Our attention takes over its masks.
    if has_experts(args) and settings.bias_rate:
        args.moe_args.load_balance_coeff = settings.bias_rate
    if hasattr(args, "moe_args"):
        args.moe_args.use_grouped_mm = False  # Ours need no particular GPU.
    type(args).update_from_config(args, job)
    _check_batches(job, mesh)
    _check_heads(args, mesh["tp"])
    _check_experts(args, job, mesh)
    if mesh["pp"] > 1:
        _check_pipeline(args, job)
    degrees = job.parallelism
    if mesh["cp"] > 1 and degrees.context_parallel_load_balancer != "headtail":
        logger.warning(
            "The ring reads tokens in headtail order, whatever context_parallel_load_balancer says."
        )
        degrees.context_parallel_load_balancer = "headtail"


def _check_batches(job: Any, mesh: dict[str, int]) -> None:
    training, validation = job.training, job.validation
    unit = 2 * mesh["cp"] * mesh["tp"]
    for name, section in data_sections(job).items():
        _check_multiple(f"{name}.seq_len", section.seq_len, unit, f"2 x cp x tp = {unit}")
    if validation.enable and validation.seq_len > training.seq_len:
        raise PlanError(
            f"validation.seq_len={validation.seq_len} is past the model's rotary table, which has "
            f"training.seq_len={training.seq_len} positions. Lower it."
        )
    if training.global_batch_size >= 0:
        rows = training.local_batch_size * mesh["dp_replicate"] * mesh["dp"]
        what = f"local_batch_size x data ranks = {rows}"
        _check_multiple("training.global_batch_size", training.global_batch_size, rows, what)


def _check_multiple(key: str, value: int, unit: int, what: str) -> None:
    if value < 1 or value % unit:
        working = [n for n in (value - value % unit, value - value % unit + unit) if n > 0]
        raise PlanError(f"{key}={value} must be a multiple of {what}. Use {nearest(key, value, working)}.")


def _check_heads(args: Any, tp: int) -> None:
    heads = getattr(args, "n_kv_heads", None) or args.n_heads
    if heads % tp:
        working = nearest("tensor_parallel_degree", tp, divisors(heads))
        raise PlanError(f"tensor_parallel_degree={tp} does not divide the {heads} KV heads. Use {working}.")


def _check_experts(args: Any, job: Any, mesh: dict[str, int]) -> None:
    degrees, settings = job.parallelism, settings_of(job)
    ep, etp = degrees.expert_parallel_degree, degrees.expert_tensor_parallel_degree
    if not has_experts(args):
        given = [f"torch_5d.{key}" for key in ROUTING if getattr(settings, key)]
        if given := given + ["parallelism.expert_parallel_degree"] * (ep > 1):
            raise PlanError(f"{job.model.name} {job.model.flavor} has no experts. Remove {', '.join(given)}.")
        return
    if etp not in (1, mesh["tp"]):
        raise PlanError(f"expert_tensor_parallel_degree={etp} must be 1, or tp={mesh['tp']}.")
    experts, ranks = args.moe_args.num_experts, mesh["dp"] * mesh["cp"] * mesh["tp"] // etp
    if experts % ep or ranks % ep:
        working = nearest("expert_parallel_degree", ep, set(divisors(experts)) & set(divisors(ranks)))
        raise PlanError(
            f"expert_parallel_degree={ep} must divide the {experts} experts and "
            f"dp x cp x tp / etp = {ranks}. Use {working}."
        )
    if degrees.expert_parallel_comm_backend != "standard":
        raise PlanError("The plug-in brings its own dispatch. Remove expert_parallel_comm_backend.")
    if converters := [name for name in job.model.converters if "grouped_mm" in name]:
        raise PlanError(f"Our experts are not quantised. Remove {converters[0]} from model.converters.")
    if moe.routing_of(args, settings) and (args.moe_args.gate_bias or job.debug.moe_force_load_balance):
        raise PlanError(
            "Our routing takes neither a gate with a bias nor debug.moe_force_load_balance. "
            "Remove routing_nodes, routing_max_nodes and balance_loss."
        )


def _check_pipeline(args: Any, job: Any) -> None:
    size = job.parallelism.pipeline_parallel_microbatch_size
    what = f"pipeline_parallel_microbatch_size={size}"
    _check_multiple("training.local_batch_size", job.training.local_batch_size, size, what)
    table, _ = pipeline.plan(args, job)
    if job.validation.enable and (rows := job.validation.local_batch_size) < table.microbatches:
        raise PlanError(
            f"validation.local_batch_size={rows} cannot fill the pipeline's {table.microbatches} "
            f"microbatches. Use {table.microbatches} or more."
        )
    mirrored = any(len(ranks) > 1 for ranks in table.placement)
    if (mirrored or getattr(args, "enable_weight_tying", False)) and (
        job.training.enable_cpu_offload or job.model.converters
    ):
        raise PlanError(
            "A pipeline with second copies of weights (dualpipe, or a tied embedding) takes neither "
            "training.enable_cpu_offload nor model.converters. Remove them."
        )
