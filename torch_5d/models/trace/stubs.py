"""Stand-ins for blocks and weights, so that a model's forward can run without them."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.patch import Change, Slot, parameter_slots, patched
from torch_5d.core.precision import compute_dtype
from torch_5d.models.hf.shared_states import TRANSLATOR


class Enough(BaseException):
    """Leaves the model's forward."""


class Arguments(NamedTuple):
    """A call's `(args, kwargs)`, flattened."""

    leaves: list[Any]
    structure: Any

    def call(self, function: Callable[..., Any], replacing: dict[int, Any]) -> Any:
        leaves = [replacing.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs = compat.unflatten(leaves, self.structure)
        return function(*args, **kwargs)


class Stub(nn.Module):
    """Answers for a block: its calls go to `handler`, and its attributes are the block's."""

    def __init__(self, block: nn.Module, index: int, handler: Callable[[int, Arguments], Any]) -> None:
        vars(self).update(_stands_for=block, _block_index=index, _handler=handler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_stands_for"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = vars(self)

        def block(*args: Any, **kwargs: Any) -> Any:
            return own["_handler"](own["_block_index"], Arguments(*compat.flatten((args, kwargs))))

        translator = vars(own["_stands_for"]).get(TRANSLATOR)
        return translator(block, *args, **kwargs) if translator else block(*args, **kwargs)

    forward = __call__


def stubs(container: nn.Module, handler: Callable[[int, Arguments], Any]) -> list[Change]:
    table = compat.children(container)
    return [(table, key, Stub(block, i, handler)) for i, (key, block) in enumerate(table.items())]


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """So that all ranks reach one verdict, and the user's random state is left alone."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        torch.default_generator.manual_seed(0)
        yield


def random_view(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random numbers in the shape of a weight, as overlapping rows of one short vector."""
    strides = (1, 3, 7, 13, 29, 31)[: like.ndim][::-1]
    length = 1 + sum(size * stride for size, stride in zip(like.shape, strides, strict=True))
    values = torch.randn(length, device="cpu")
    values = values / math.sqrt(max(like.shape)) if like.ndim > 1 else 1 + values / 4
    return nn.Parameter(values.to(device, dtype).as_strided(like.shape, strides), requires_grad=False)


def trial_state(
    model: nn.Module,
    skip: nn.Module | None,
    dtype: torch.dtype | None,
    device: torch.device,
    training: bool,
    kept_in_fp32: Collection[Slot] = (),
) -> list[Change]:
    """Gives the model, but for `skip`, random weights that take no memory."""
    skipped = set(skip.modules()) if skip is not None else set()
    changes: list[Change] = []
    for _, (module, key), weight in parameter_slots(model):
        if module not in skipped:
            own = compute_dtype(weight.dtype, dtype, (module, key) in kept_in_fp32)
            changes.append((compat.parameters(module), key, random_view(weight, own, device)))
    for module in (module for module in model.modules() if module not in skipped):
        changes.append((vars(module), "training", training))
        for key, buffer in compat.buffers(module).items():
            if buffer is not None:
                changes.append((compat.buffers(module), key, _like(buffer).to(device, copy=True)))
    return changes


@contextlib.contextmanager
def on_random_weights(module: nn.Module) -> Iterator[None]:
    """For a test run of one module: on the CPU, in fp32 and eval mode, and leaving no trace."""
    cpu = torch.device("cpu")
    with (
        torch.no_grad(),
        seeded(cpu),
        forgetting(module),
        patched(trial_state(module, None, torch.float32, cpu, training=False)),
    ):
        yield


def decoys(blocks: nn.Module) -> list[Change]:
    """Keeps the real weights and buffers from a forward pass that reaches through its stubs."""
    changes: list[Change] = []
    for _, (module, key), weight in parameter_slots(blocks):
        zeros = torch.zeros(1 + sum(weight.shape), dtype=weight.dtype, device=weight.device)
        decoy = nn.Parameter(zeros.as_strided(weight.shape, [1] * weight.ndim), requires_grad=False)
        changes.append((compat.parameters(module), key, decoy))
    for table in map(compat.buffers, blocks.modules()):
        changes += [(table, key, buffer.clone()) for key, buffer in table.items() if buffer is not None]
    return changes


def _like(buffer: Tensor) -> Tensor:
    """On the meta device, values that differ as a table's would, and are the same in every run."""
    if not buffer.is_meta:
        return buffer
    if not buffer.is_floating_point():
        return torch.ones_like(buffer, device="cpu")
    values = torch.arange(buffer.numel(), device="cpu").view(buffer.shape)
    return (1 + values % 7 / 7).to(buffer.dtype)


@contextlib.contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """Undoes what modules keep of a trial run, such as a table for its length."""
    kinds = vars, compat.buffers, compat.parameters, compat.children
    tables = [table(module) for module in model.modules() for table in kinds]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, before, strict=True):
            table.clear()
            table.update(contents)


def close(a: Tensor, b: Tensor) -> bool:
    """Whether they are equal up to the rounding of their dtype, which on a GPU may be that of TF32."""
    tolerance = 5e-2 if min(a.element_size(), b.element_size()) <= 2 else 1e-4 if a.is_cpu else 2e-3
    a, b = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm())
