"""Every private torch name that the package uses."""

import ctypes
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed.tensor import DTensor
from torch.optim import _muon, adam
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy


def version(x: Tensor) -> int:
    """A count that grows whenever `x` is changed in place."""
    return x._version


def timeout(group: ProcessGroup) -> timedelta | None:
    """How long the group's collectives wait, where its backend says."""
    backend: Any = group._get_backend(group._device_types[0]) if group._device_types else None
    return getattr(getattr(backend, "options", None), "_timeout", None)


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters. Unlike `setattr`, it takes any tensor."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def global_hooks() -> list[Any]:
    """Those that every module runs."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}_hooks").values()]


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {
        "forward pre-hook": module._forward_pre_hooks,
        "forward hook": module._forward_hooks,
        "backward pre-hook": module._backward_pre_hooks,
        "backward hook": module._backward_hooks,
    }


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def without_forward_hooks(module: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """As changes to the module's attributes."""
    return [(vars(module), table, {}) for table in ("_forward_pre_hooks", "_forward_hooks")]


def share_contents(source: nn.Module, target: nn.Module) -> None:
    """Gives `target` the very tables of parameters, buffers and children that `source` has."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(target)[table] = vars(source)[table]


def is_saving_by_hooks() -> bool:
    """As inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def backward(outputs: tuple[Tensor, ...], grads: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward` without its checks in Python, which the engine makes again."""
    run = torch.autograd._engine_run_backward
    run(outputs, grads, False, False, (), allow_unreachable=True, accumulate_grad=True)


def local(x: Tensor) -> Tensor:
    """A DTensor's shard, without the autograd function that `to_local` costs."""
    return x._local_tensor if isinstance(x, DTensor) else x


def laid_out_like(shard: Tensor, whole: Any) -> DTensor:
    """`shard` as a DTensor of the layout and dtype of `whole`, far quicker than by `from_local`."""
    return DTensor(shard, whole._spec, requires_grad=False)


def norms(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def add_(tensors: list[Tensor], others: list[Tensor]) -> None:
    torch._foreach_add_(tensors, others)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dicts, and their structure."""
    leaves: list[Any] = []
    return leaves, _outline(tree, leaves)


def _outline(tree: Any, leaves: list[Any]) -> Any:
    """None for a leaf. Each block's call passes here, and pytree is slow over plain types."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, [_outline(x, leaves) for x in tree]
    if kind is dict:
        return kind, [(key, _outline(x, leaves)) for key, x in tree.items()]
    if kind not in pytree.SUPPORTED_NODES and not isinstance(tree, tuple):
        leaves.append(tree)
        return None
    inner, spec = pytree.tree_flatten(tree)
    leaves += inner
    return None, spec


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _filled(structure, iter(leaves))


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, parts = outline
    if kind is dict:
        return {key: _filled(part, leaves) for key, part in parts}
    if kind is None:
        return pytree.tree_unflatten([next(leaves) for _ in range(parts.num_leaves)], parts)
    return kind([_filled(part, leaves) for part in parts])


def backend_name(group: ProcessGroup) -> str:
    """`dist.get_backend`, without its checks."""
    return distributed_c10d._world.pg_map[group][0]


# The checks in `torch.distributed`'s own functions take as long as the launch. torch 2.13 renamed both.
def start_all_gather(whole: Tensor, own: Tensor, group: Any) -> dist.Work:
    return (getattr(group, "all_gather_single", None) or group._allgather_base)(whole, own)


def start_reduce_scatter(own: Tensor, whole: Tensor, group: Any) -> dist.Work:
    start = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return start(own, whole, distributed_c10d.ReduceScatterOptions())


def _fsdp_group(module: Any) -> Any:
    state = module._get_fsdp_state()
    return state._fsdp_param_groups[0] if hasattr(state, "_fsdp_param_groups") else state._fsdp_param_group


def fsdp_start(root: Any) -> None:
    """Lets the modules under `root` share streams, as the root's first forward would."""
    root._get_fsdp_state()._lazy_init()


def _fsdp_run(method: Any, *args: Any) -> None:
    """Runs a method of an FSDP2 group. With no profiler on, it leaves out the labels, which are slow."""
    scope = vars(sys.modules[type(method.__self__).__module__])
    label = scope.get("record_function")
    scope["record_function"] = label if torch.autograd._profiler_enabled() else nullcontext
    try:
        method(*args)
    finally:
        scope["record_function"] = label


def fsdp_prefetch(module: Any) -> None:
    """`unshard(async_op=True)`, which would first validate every parameter again."""
    _fsdp_run(_fsdp_group(module).unshard, True)


def fsdp_gather(module: Any) -> None:
    """Waits for `fsdp_prefetch`."""
    _fsdp_run(_fsdp_group(module).wait_for_unshard)


def fsdp_leave_attributes(module: Any) -> None:
    """From now on no gather or release spends time on setting the module's parameters."""
    for parameter in _fsdp_group(module).fsdp_params:
        parameter._setattr_on_modules = id


def fsdp_reduce(module: Any, grads: list[Tensor | None]) -> None:
    """Starts the reduce-scatter of these gradients, one for each parameter. It empties the list."""
    group = _fsdp_group(module)
    for parameter in group.fsdp_params:
        if isinstance(getattr(type(parameter), "unsharded_accumulated_grad", None), property):  # from 2.15
            parameter.unsharded_param.grad = grads.pop(0)
        else:
            parameter.unsharded_accumulated_grad = grads.pop(0)
    _fsdp_run(group.post_backward)
    group._training_state = type(group._training_state).IDLE
    # Left in the context that all modules share, it would make the next module's wait for this one.
    context = group.comm_ctx
    states = getattr(context, "reduce_scatter_states", None) or [vars(context).get("reduce_scatter_state")]
    vars(module)["reductions"] = [state for state in states if state]
    states.clear()
    context.reduce_scatter_state = None


def fsdp_wait(module: Any) -> None:
    """Orders the current stream after the module's reduce-scatter, and frees that one's input."""
    group = _fsdp_group(module)
    group._wait_for_post_backward()
    for state in vars(module).pop("reductions", ()):
        if state.event is not None:
            group.device_handle.current_stream().wait_event(state.event)


def thread_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes (a default device) and dispatch modes (fake tensors, counters)."""
    return (
        torch.overrides._get_current_function_mode_stack(),
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )


def is_under_a_mode() -> bool:
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


without_top_function_mode = torch.overrides._pop_mode_temporarily


def push_modes(modes: tuple[list[Any], list[Any]]) -> None:
    """Puts another thread's modes on this one, without entering them a second time."""
    for mode in modes[0]:
        torch.overrides._push_mode(mode)
    for mode in modes[1]:
        torch.utils._python_dispatch._push_mode(mode)


def pop_modes(modes: tuple[list[Any], list[Any]]) -> None:
    for _ in modes[0]:
        torch.overrides._pop_mode()
    for _ in modes[1]:
        torch.utils._python_dispatch._pop_mode()


# The kernels behind `scaled_dot_product_attention`. Only they return the log-sum-exp that a merge needs.
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
varlen_attention = torch.ops.aten._flash_attention_forward.default
varlen_attention_backward = torch.ops.aten._flash_attention_backward.default
sdpa_choice = torch._fused_sdp_choice

scaled_mm, scaled_grouped_mm = torch._scaled_mm, torch._scaled_grouped_mm

_DISPATCH_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def ordinary_dispatch() -> Any:
    """Lets autograd and the compiler work inside an operator, which a dispatch mode calls with both off."""
    return torch._C._ForceDispatchKeyGuard(*_DISPATCH_KEYS)


TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_torch_function: Any = torch._C._disabled_torch_function_impl
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
tree_leaves = pytree.tree_leaves
register_tree = pytree.register_pytree_node
tree_map_only: Any = pytree.tree_map_only


def tensor_without_data(cls: Any, like: Tensor) -> Any:
    """An instance of the tensor subclass `cls`, on the CPU and laid out as `like`."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
    )


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that this call of an ATen operator changes."""
    given = [*zip(op._schema.arguments, args, strict=False)]
    given += [(a, kwargs[a.name]) for a in op._schema.arguments if a.name in kwargs]
    return pytree.tree_leaves([value for a, value in given if a.alias_info and a.alias_info.is_write])


@contextmanager
def trunc_normal_seen_by(take: Callable[[Tensor, Callable[..., object]], bool]) -> Iterator[None]:
    """Offers each `nn.init.trunc_normal_` to `take(tensor, sample)`: its rejection loop needs real values."""
    original: Any = torch.nn.init._no_grad_trunc_normal_

    def offer(tensor: Tensor, *args: Any, generator: torch.Generator | None = None) -> Tensor:
        taken = take(tensor, lambda out, generator: original(out, *args, generator=generator))
        return tensor if taken else original(tensor, *args, generator=generator)

    torch.nn.init._no_grad_trunc_normal_ = offer  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.nn.init._no_grad_trunc_normal_ = original


def pipeline_action(text: str) -> Any:
    """An entry of upstream's `pipeline_order`, from its CSV notation."""
    from torch.distributed.pipelining.schedules import _Action  # slow to import

    return _Action.from_str(text)


orthogonalise = _muon._zeropower_via_newtonschulz
muon_rate = _muon._adjust_lr


def recorded_collectives() -> list[dict[str, Any]]:
    """The entries of NCCL's flight recorder, finished or not, oldest first."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return json.loads(dump(True, False)).get("entries", []) if dump else []


def high_priority_nccl(timeout: timedelta | None) -> Any:
    """Options for a new group. torch warns unless they have the group's timeout."""
    options: Any = vars(dist)["ProcessGroupNCCL"].Options(is_high_priority_stream=True)
    if timeout is not None:
        options._timeout = timeout
    return options


def forget_process_groups() -> None:
    """In a forked child. The groups are kept alive: freeing one waits for threads that the fork lacks."""
    if not dist.is_initialized():
        return
    world = distributed_c10d._world
    for group in world.pg_map:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
        table.clear()
    for tags in (world.pg_to_tag, world.tags_to_pg):
        tags.clear()
    world.group_count = 0
    distributed_c10d._update_default_pg(None)
    torch._C._distributed_c10d._unregister_all_process_groups()


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _overwritten_after(node: torch.fx.Node) -> set[int]:
    """The storages that later nodes write to. Inductor makes a scatter in place if it is the last reader."""
    later = [x for x in node.graph.nodes if x > node and isinstance(x.target, torch._ops.OpOverload)]
    written = (y for x in later for y in written_arguments(x.target, x.args, x.kwargs))
    return {storage_id(y.meta["val"]) for y in written if isinstance(y, torch.fx.Node)}


def forbid_buffer_reuse(ops: Iterable[Any]) -> None:
    """Inductor overwrites a buffer after its last use in a graph. Not so these operators' tensors.

    Each has its Python function as `.kernel`.
    """
    from torch._inductor import lowering, virtualized  # slow to import

    def lower(op: Any, *args: Any) -> Any:
        graph = virtualized.V.graph
        node, overwritten = graph.current_node, _overwritten_after(graph.current_node)

        def kept_apart(tree: Any, fakes: Any) -> Any:
            leaves, structure = pytree.tree_flatten(tree)
            for index, fake in enumerate(pytree.tree_leaves(fakes)):
                if isinstance(fake, Tensor) and storage_id(fake) in overwritten:
                    leaves[index] = lowering.clone(leaves[index])
            return pytree.tree_unflatten(leaves, structure)

        args = kept_apart(args, torch.fx.map_arg(node.args, lambda x: x.meta.get("val")))
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*args)
        outputs = pytree.tree_leaves(results)
        kernel: Any = graph.operations[-1 - len(outputs)]  # Each output is an operation of its own.
        assert kernel.op_overload is op
        kernel.set_python_kernel_name(f"{kernel.python_kernel_name}.kernel")
        for name in [x.get_name() for x in (*kernel.inputs, *outputs) if x is not None]:
            buffer = graph.name_to_buffer.get(name)
            graph.never_reuse_buffers.update(
                [name, *(buffer.get_inputs_that_alias_output() if buffer else ())]
            )
        return kept_apart(results, node.meta["val"])

    for op in ops:
        if op not in lowering.lowerings:
            lowering.add_needs_realized_inputs(op)
            lowering.add_layout_constraint(op, lowering.constrain_to_fake_tensors)
            lowering.lowerings[op] = partial(lower, op)


def _keep_operators_and_choices(joint: torch.fx.GraphModule, inputs: Any) -> torch.fx.GraphModule:
    """Ours communicate, and a choice that is made again from other roundings may differ."""
    aten = torch.ops.aten
    for node in joint.graph.nodes:
        if isinstance(op := node.target, torch._ops.OpOverload) and (
            (op.namespace != "aten" and op.namespace != "prims")
            or op.overloadpacket in (aten.topk, aten.sort, aten.argmax, aten.max, aten._grouped_mm)
        ):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return joint


def compiler_settings(graphs: int, recompute: bool) -> list[Callable[[], Callable[[], None]]]:
    """Each applies settings when called, and returns what undoes them. `config.patch` is too slow.

    A function may have so many `graphs`. With `recompute` they keep only what is dear to compute again.
    """
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    settings = [dynamo._make_closure_patcher(recompile_limit=graphs)]
    flags = {"aggressive_recomputation": True, "joint_custom_pass": _keep_operators_and_choices}
    return settings + [functorch._make_closure_patcher(**flags)] * recompute  # type: ignore[attr-defined]


def tracing_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile(fullgraph=True)` raises, before any of a call has run, if it gives up."""
    from torch._dynamo import exc

    untraceable = exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.UncapturedHigherOrderOpError
    return *untraceable, exc.FailOnRecompileLimitHit


# What a dry run needs.
READ, COPY_TO = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._to_copy.default
ALL_GATHER_BASE, REDUCE_SCATTER_BASE = "_allgather_base_", "_reduce_scatter_base_"  # c10d's operators
TO_COPY = "_to_copy"
RESET_PARAMETERS = "_reset_parameters"  # as MultiheadAttention and Transformer spell it
WRAPPED_MODULES = "_checkpoint_wrapped_module", "_orig_mod"  # what checkpointing and compilation add to names
INDUCTOR = "torch._inductor.compile_fx"
GROUPED_MM = torch.ops.aten._grouped_mm.default


def fake_store() -> Any:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    return FakeStore()


def meta_refusals() -> list[tuple[Any, str]]:
    """Checks that turn the meta device away, as (owner, name)."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    found: list[tuple[Any, str]] = [
        (FSDPParamGroup, "_validate_no_meta_params"),
        (adam, "_device_dtype_check_for_fused"),
    ]
    if hasattr(_fsdp_collectives, "record_grad_output_stream"):  # In torch 2.16 it wants a GPU's stream.
        found.append((_fsdp_collectives, "record_grad_output_stream"))
    return found


class DispatchMode(TorchDispatchMode):
    """Without the wrapper that hides a mode from the compiler, which takes a fifth of a dry run's time."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(op: Any) -> Any:
    return op._schema


def finished_work() -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


def group_among(args: tuple[Any, ...]) -> ProcessGroup:
    """The group of a c10d operator: the first of its arguments that is an object."""
    return ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata
