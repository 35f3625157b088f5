"""Every private torch name that the package uses."""

import torch
from torch import Tensor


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


def local(x: Tensor) -> Tensor:
    """A DTensor's shard, without the autograd function that `to_local` costs."""
    return x._local_tensor if isinstance(x, DTensor) else x


def norms(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dicts, and their structure."""
    return pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return pytree.tree_unflatten(leaves, structure)


def _fsdp_group(module: Any) -> Any:
    state = module._get_fsdp_state()
    return state._fsdp_param_groups[0] if hasattr(state, "_fsdp_param_groups") else state._fsdp_param_group


def fsdp_start(root: Any) -> None:
    """Lets the modules under `root` share streams, as the root's first forward would."""
    root._get_fsdp_state()._lazy_init()


def fsdp_reduce(module: Any, grads: list[Tensor | None]) -> None:
    """Starts the reduce-scatter of these gradients, one for each parameter. It empties the list."""
    group = _fsdp_group(module)
    for parameter in group.fsdp_params:
        parameter.unsharded_accumulated_grad = grads.pop(0)
    group.post_backward()
    group._training_state = type(group._training_state).IDLE


def fsdp_wait(module: Any) -> None:
    """Orders the current stream after the module's reduce-scatter."""
    _fsdp_group(module)._wait_for_post_backward()


def thread_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes (a default device) and dispatch modes (fake tensors, counters)."""
    return (
        torch.overrides._get_current_function_mode_stack(),
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )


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
