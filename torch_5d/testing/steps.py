"""Steps of clipped SGD, which unlike Adam hides no wrong scale: on the plain model, and under a layout."""

import contextlib
import copy
import functools
import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from torch_5d._parallelize import parallelize
from torch_5d.core import patch
from torch_5d.core.mesh import init_mesh
from torch_5d.models.hf.precision import kept_in_fp32
from torch_5d.models.spec import ModelSpec
from torch_5d.tensor.loss import LossFn
from torch_5d.testing import images, plain
from torch_5d.testing.batches import Sample
from torch_5d.testing.layouts import CheckedLayout
from torch_5d.weights.state_dict import full_state_dict

# So small a limit always clips, and the next step then shows whether it did.
MAX_NORM, RATE = 0.01, 25.0


@dataclass(frozen=True)
class CheckSubject:
    model: nn.Module  # in fp32 and eval mode, and never changed
    spec: ModelSpec | None
    loss_fn: LossFn | None

    def drawn(self, seed: int) -> Any:
        """A copy with every weight random. Norms of ones and biases of zeros would hide a missing sum."""
        model, generator = copy.deepcopy(self.model), torch.Generator().manual_seed(seed % 2**63)
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        for name, x in model.named_parameters():
            values = torch.randn(x.shape, generator=generator)
            if x.ndim < 2:
                # A gain that starts at 0, as Gemma's do, has 1 added by its module.
                x.data = values / 4 + ("bias" not in name and bool(x.any()))
            else:
                # Blocks that drown the embeddings would amplify rounding, and so hide small faults.
                inputs = max(x.shape[1:].numel() if x.ndim > 3 else x.size(-1), 16)
                x.data = values * (1.5 if id(x) in tables else 0.6) / inputs**0.5
        for state in model.buffers():
            if state.is_floating_point() and state.ndim == 1 and not state.any():  # as a router's bias
                state.copy_(torch.randn(state.shape, generator=generator) / 16)
        return model


@dataclass
class StepResult:
    loss: float
    norm: float
    gradients: dict[str, Tensor]
    digests: dict[tuple[str, tuple[int, ...]], bytes] = field(default_factory=dict)  # by name and shard
    notes: list[str] = field(default_factory=list)


def whole_norm(tensors: Mapping[str, Tensor]) -> float:
    return sum(float(x.double().square().sum()) for x in tensors.values()) ** 0.5


def plain_steps(
    model: nn.Module, samples: Sequence[Sample], loss_fn: Any, dtype: torch.dtype
) -> list[StepResult]:
    """The weights stay in fp32, and compute as copies in `dtype`."""
    plain.use_plainest_kernels(model)
    parameters, steps = dict(model.named_parameters()), []
    weights = {name: x.data for name, x in parameters.items()}
    kept = {id(getattr(*slot)) for slot in kept_in_fp32(model, dtype)}
    for sample in samples:
        for name, x in parameters.items():
            x.data, x.grad = weights[name].to(torch.float32 if id(x) in kept else dtype), None
        loss = plain.loss(model, sample.batch, loss_fn)
        loss.backward()
        trained = {name: x for name, x in parameters.items() if x.requires_grad}
        grads = {n: (torch.zeros_like(x) if x.grad is None else x.grad).float() for n, x in trained.items()}
        steps.append(StepResult(loss.item(), norm := whole_norm(grads), grads))
        for name, grad in grads.items():
            weights[name] = weights[name] - RATE * min(1.0, MAX_NORM / (norm + 1e-6)) * grad
    return steps


def laid_out(model: nn.Module, layout: CheckedLayout, spec: ModelSpec | None) -> Any:
    # Inductor would take minutes, on kernels that no GPU runs. Tracing is what meets the layout.
    with patch.replaced(torch, "compile", functools.partial(torch.compile, backend="aot_eager")):
        return parallelize(model, init_mesh(**layout.mesh, device="cpu"), layout.plan, spec=spec)


def parallel_steps(
    model: nn.Module, samples: Sequence[Sample], subject: CheckSubject, layout: CheckedLayout
) -> list[StepResult]:
    """Only rank 0 keeps the gradients."""
    steps = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parallel = laid_out(model, layout, subject.spec)
        notes = [str(warning.message) for warning in caught if warning.filename == __file__]
        optimizer = torch.optim.SGD(parallel.parameters(), lr=RATE)
        for sample in samples:
            share = _share(sample.batch, parallel.data_rank, parallel.data_size, plain.core(subject.model))
            calls = [2 * sample.tokens] * 2 if sample.tokens else [None]
            loss = sum(parallel.forward_backward(share, loss_fn=subject.loss_fn, tokens=n) for n in calls)
            grads, digests = full_state_dict(parallel, grads=True), _digests(parallel)
            norm = float(parallel.clip_grad_norm_(MAX_NORM))
            steps.append(StepResult(float(loss), norm, {} if dist.get_rank() else grads, digests, notes))
            optimizer.step()
            optimizer.zero_grad()
    return steps


def _share(x: Any, rank: int, size: int, model: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_share(one, rank, size, model) for one in x]
    if isinstance(x, Mapping):
        if x.get("position_ids") is not None and "input_ids" in x:
            x = {**x, "position_ids": x["position_ids"].expand_as(x["input_ids"])}
        x, own = images.share(model, x, rank, size) if images.has_images(x) else (x, {})
        return {key: _share(value, rank, size, model) for key, value in x.items()} | own
    return None if x is None else x.tensor_split(size)[rank]


def _digests(parallel: Any) -> dict[tuple[str, tuple[int, ...]], bytes]:
    found = {}
    for name, x in parallel.named_parameters():
        if x.grad is not None:
            place = zip(x.placements, x.device_mesh.get_coordinate(), strict=True)
            shard = tuple(0 if placement == Replicate() else index for placement, index in place)
            bits = x.grad.to_local().flatten().contiguous().view(torch.uint8).tolist()
            found[name, shard] = hashlib.sha256(bytes(bits)).digest()
    return found


@contextlib.contextmanager
def choices_held(hold: bool) -> Iterator[list[bool]]:
    """Has every top-k take the same evenly spaced entries. Yields a list that is not empty once one has.

    In 16 bits rounding sends a few tokens in a hundred to another expert, which moves gradients as much
    as a fault does. The steps in fp32 check the real choices.
    """
    calls: list[bool] = []

    @torch.compiler.disable
    def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        calls[:] = [True]
        spaced = torch.arange(k, device=input.device) * input.size(dim) // max(k, 1)
        index = spaced.expand(*input.movedim(dim, -1).shape[:-1], k).movedim(-1, dim).contiguous()
        return torch.return_types.topk((input.gather(dim, index), index))

    with contextlib.ExitStack() as stack:
        for owner in (torch, Tensor) if hold else ():
            stack.enter_context(patch.replaced(owner, "topk", topk))
        yield calls
