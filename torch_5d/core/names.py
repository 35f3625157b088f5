"""Dotted module names, and patterns of them."""

from collections.abc import Container
from fnmatch import fnmatchcase

from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.errors import PlanError, suggest

UP_PROJECTIONS = (".q_b_proj", ".kv_b_proj")  # MLA's, from its latents to all heads


def matching(model: nn.Module, pattern: str, what: str) -> list[str]:
    """The modules that match, as in `parallelize_module`: a wildcard stays within one part of a name."""
    found: dict[str, nn.Module] = {"": model}
    for part in pattern.split("."):
        children = {
            f"{name}.{key}".lstrip("."): child
            for name, module in found.items()
            for key, child in compat.children(module).items()
            if child is not None and (key == part or fnmatchcase(key, part))
        }
        if not children:
            known = dict.fromkeys(key for module in found.values() for key in compat.children(module))
            raise PlanError(f"{what} names {pattern!r}, but there is no {part!r}. {suggest(part, known)}")
        found = children
    return list(found)


def inside(name: str, ancestors: Container[str]) -> bool:
    """Whether one of `ancestors` is above the module `name`."""
    while name := name.rpartition(".")[0]:
        if name in ancestors:
            return True
    return False


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])
