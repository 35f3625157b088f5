"""The keys of torchtitan 0.2 that we know and do not honour."""

from collections.abc import Mapping
from typing import Any

from torch_5d.recipe.errors import InputError

_LOADER = "num_workers persistent_workers pin_memory prefetch_factor"
_BY_SECTION = {
    "job": "config_file",
    "profiling": "enable_memory_snapshot save_memory_snapshot_folder",
    "metrics": "disable_color_printing save_for_all_ranks",
    "model": "print_after_conversion",
    "optimizer": "early_step_in_backward",
    "training": "gc_freq gc_debug",
    "training.dataloader": _LOADER,
    "validation.dataloader": _LOADER,
    "parallelism": """disable_loss_parallel enable_async_tensor_parallel
        pipeline_parallel_expert_parallel_overlap context_parallel_load_balancer
        context_parallel_rotate_method expert_parallel_comm_backend""",
    "checkpoint": "enable_ft_dataloader_checkpoints last_save_model_only",
    "activation_checkpoint": """selective_ac_option per_op_sac_force_recompute_mm_shapes_by_fqns early_stop
        memory_budget visualize_memory_budget_pareto preserve_rng_state determinism_check debug""",
    "compile": "backend",
    # These do nothing until `model.converters` names them.
    "quantize.linear.float8": """enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp
        recipe_name filter_fqns emulate""",
    "quantize.linear.mx": "mxfp8_dim1_cast_kernel_choice recipe_name filter_fqns",
    "quantize.grouped_mm.float8": "fqns",
    "quantize.grouped_mm.mx": "recipe_name fqns",
    "comm": "trace_buf_size save_traces_folder save_traces_file_prefix",
    "memory_estimation": "disable_fake_mode",
    "fault_tolerance": """process_group process_group_timeout_ms replica_id group_size min_replica_size
        semi_sync_method""",
}

# The one value with which each of these leaves the result alone, and what another value asks for.
_DECISIVE: dict[str, tuple[Any, str]] = {
    "job.custom_config_module": ("", "a torchtitan extension"),
    "experimental.custom_import": ("", "a torchtitan extension"),
    "experimental.custom_args_module": ("", "a torchtitan extension"),
    "model.converters": ([], "a converted model"),
    "model.tokenizer_path": ("", "a tokenizer apart from model.hf_assets_path"),
    "checkpoint.create_seed_checkpoint": (False, "a seed checkpoint"),
    "comm.mode": ("default", "simulated communication"),
    "memory_estimation.enable": (False, "an estimate in place of a run"),
    "fault_tolerance.enable": (False, "TorchFT"),
    "debug.moe_force_load_balance": (False, "forced routing"),
}

KEYS = (*(f"{section}.{key}" for section, keys in _BY_SECTION.items() for key in keys.split()), *_DECISIVE)


def refuse_decisive(unhonoured: Mapping[str, Any]) -> None:
    """Refuses a key whose neglect would change the result."""
    for problem in _decisive(unhonoured).values():
        raise InputError(f"{problem} Remove the key.")


def warnings(unhonoured: Mapping[str, Any]) -> list[str]:
    """Names every key, for a command that goes on without them."""
    decisive = _decisive(unhonoured)
    harmless = ", ".join(key for key in unhonoured if key not in decisive)
    lines = [f"These torchtitan keys have no effect here: {harmless}."] if harmless else []
    return lines + [f"{problem} It is left out." for problem in decisive.values()]


def _decisive(unhonoured: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} = {unhonoured[key]!r} asks for {wish}, which torch-5d train does not offer."
        for key, (harmless, wish) in _DECISIVE.items()
        # As text, since a value from the command line has no type.
        if str(unhonoured.get(key, harmless)).lower() not in ("", str(harmless).lower())
    }
