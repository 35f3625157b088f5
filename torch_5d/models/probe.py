"""Learns a model's wiring by running its forward around stubs, and refuses what a stage could not repeat.

Two runs with different random weights show which arguments of a block depend on weights. A third, of
another length, shows which dimensions run along the sequence.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, parameter_slots, patched
from torch_5d.core.segments import ENTRY
from torch_5d.models import logits
from torch_5d.models.adapter import Adapter
from torch_5d.models.parts import Parts
from torch_5d.models.stubs import Arguments, seeded, stubs, trial_state
from torch_5d.models.wiring import BlockWiring, Carried, Passed, Wiring

ROWS, LENGTH, OTHER_LENGTH = 2, 5, 3


def signature(block: nn.Module) -> tuple[Any, ...]:
    """Equal for blocks that are built alike, of which one stands for all."""
    shapes = tuple((name, weight.shape) for name, weight in block.named_parameters())
    return tuple(type(module) for module in block.modules()), shapes


def block_state(
    parts: Parts, block: nn.Module, dtype: torch.dtype | None, device: torch.device
) -> list[Change]:
    """What a block needs for a trial run. Its experts, which are ours to run, just pass tokens on."""
    experts = [module for module in block.modules() if module in parts.experts.values()]
    passing: list[Change] = [(vars(module), "forward", lambda x, *_, **__: x) for module in experts]
    return trial_state(block, None, dtype, device, training=False) + passing


class _Run(TorchFunctionMode):
    """One forward pass, and what it did."""

    def __init__(
        self, parts: Parts, adapter: Adapter, dtype: torch.dtype | None, device: torch.device, length: int
    ):
        super().__init__()
        self.parts, self.adapter, self.dtype, self.device, self.length = parts, adapter, dtype, device, length
        self.blocks = list(parts.blocks.values())
        self.calls: list[Arguments] = []
        self.results: list[tuple[list[Any], Any]] = []
        self.alike: dict[Any, tuple[list[Any], Any]] = {}
        self.ends: dict[str, tuple[Tensor, Tensor]] = {}  # the input and output of the norm and the head
        self.uses: set[str] = set()  # weights that are used other than as an embedding
        self.tables: dict[str, Tensor] = {}  # and those that are, with their indices
        self.ids = torch.arange(ROWS * length, device=device).view(ROWS, length) % 2
        self.positions = torch.arange(length, device=device).repeat(ROWS, 1)
        changes = trial_state(parts.model, parts.container, dtype, device, training=True)
        changes += [(vars(parts.head), "forward", self._head)]
        changes += [(vars(parts.norm), "forward", self._norm)] if parts.norm else []
        with patched(changes):
            self.names = {id(weight): name for name, _, weight in parameter_slots(parts.model)}
            with patched(stubs(parts.container, self._block)), self:
                self.output = adapter.run(self.ids, self.positions, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and id(args[1]) in self.names:
            self.tables[self.names[id(args[1])]] = args[0]
            return args[1][args[0] % len(args[1])]
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            used = (self.names.get(id(x)) for x in compat.flatten((args, kwargs))[0])
            self.uses.update(name for name in used if name)
        return result

    def _fresh(self, like: Tensor) -> Tensor:
        values = torch.randn(like.shape, device="cpu")
        return values.to(like) if like.is_floating_point() else (values > 0).to(like)

    def _block(self, index: int, arguments: Arguments) -> Any:
        if index != len(self.calls):
            raise PlanError(f"The model calls block {index} out of turn. It must call each once, in order.")
        self.calls.append(arguments)
        if self.adapter.verified:
            leaves, structure = compat.flatten(self._fresh(arguments.leaves[0]))
        else:
            if (key := signature(block := self.blocks[index])) not in self.alike:
                with patched(block_state(self.parts, block, self.dtype, self.device)):
                    leaves, structure = compat.flatten(arguments.call(block.forward, {}))
                places = {id(x): i for i, x in enumerate(arguments.leaves) if isinstance(x, Tensor)}
                self.alike[key] = [Passed(places[id(x)]) if id(x) in places else x for x in leaves], structure
            leaves, structure = self.alike[key]
            leaves = [
                arguments.leaves[x.argument] if isinstance(x, Passed) else self._copy(x) for x in leaves
            ]
        self.results.append((leaves, structure))
        return compat.unflatten(leaves, structure)

    def _copy(self, result: Any) -> Any:
        return self._fresh(result) if isinstance(result, Tensor) else result

    def _norm(self, x: Tensor) -> Tensor:
        self.ends["norm"] = x, self._fresh(x)
        return self.ends["norm"][1].clone()

    def _head(self, x: Tensor) -> Tensor:
        self.ends["head"] = x, logits.ramp(x, self.parts.head.out_features)
        return self.ends["head"][1].clone()


def _differs(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and not torch.equal(a.nan_to_num(), b.nan_to_num())


def _is_by_token(x: Any) -> bool:
    return isinstance(x, Tensor) and x.shape[:2] == (ROWS, LENGTH)


def _carried(x: Tensor, what: str) -> Carried:
    if not _is_by_token(x):
        raise PlanError(
            f"{what} has the shape {tuple(x.shape)} for {ROWS} rows of {LENGTH} tokens. What depends on "
            "weights and passes between blocks must be [batch, length, ...]."
        )
    return Carried(tuple(x.shape[2:]), x.dtype)


def _source(x: Tensor, results: list[Any], taker: str) -> int:
    for index, result in enumerate(results):
        if result is x:
            return index
    raise PlanError(
        f"{taker} takes a tensor that depends on weights, but that the block before it did not return. "
        "Move what the model does between blocks into them."
    )


def _blocks(parts: Parts, run: _Run, again: _Run, shorter: _Run) -> list[BlockWiring]:
    wirings: list[BlockWiring] = []
    made: set[int] = set()  # the tensors that the block before made
    for index, name in enumerate(parts.blocks):
        leaves, (results, structure) = run.calls[index].leaves, run.results[index]
        carried, along = {}, {}
        for i, (x, y, z) in enumerate(
            zip(*(r.calls[index].leaves for r in (run, again, shorter)), strict=True)
        ):
            if _differs(x, y) or id(x) in made:
                carried[i] = _carried(x, f"An argument of {name}")
            elif isinstance(x, Tensor):
                along[i] = tuple(d for d in range(x.ndim) if (x.size(d), z.size(d)) == (LENGTH, OTHER_LENGTH))
        if index:
            wirings[-1].handed_on = [_source(leaves[i], run.results[index - 1][0], name) for i in carried]
        fixed = {id(leaves[i]): Passed(i) for i in along}
        made = {id(x) for x in results if isinstance(x, Tensor)} - fixed.keys()
        kinds = [fixed.get(id(x)) or (_carried(x, name) if _is_by_token(x) else x) for x in results]
        wirings.append(BlockWiring(carried, along, kinds, structure, [], run.calls[index]))
    return wirings


def _check_calls(parts: Parts, run: _Run) -> None:
    spec = parts.spec
    called = {
        spec.embedding: any(parts.model.get_parameter(name) is parts.embedding.weight for name in run.tables),
        spec.blocks: len(run.calls) == len(parts.blocks),
        spec.norm: "norm" in run.ends or not spec.norm,
        spec.head: "head" in run.ends,
    }
    if missed := [name for name, seen in called.items() if not seen]:
        raise PlanError(f"The model's forward does not call all of {missed[0]}, which its spec names.")
    if strays := sorted(name for name in {*run.uses, *run.tables} if parts.segment(name) != ENTRY):
        raise PlanError(
            f"The model uses {strays[0]} outside its own block, norm or head. Move that use there."
        )


def _around_head(run: _Run, final: int) -> tuple[float, float, float | None]:
    normed = run.ends["norm"][1] if "norm" in run.ends else run.results[-1][0][final]
    taken, given = run.ends["head"]
    return logits.hidden_scale(normed, taken), *logits.scale_and_cap(given, run.adapter.logits(run.output))


def _learned_positions(parts: Parts, run: _Run) -> int | None:
    by_place = (
        n for n, ids in run.tables.items() if ids.shape[-1:] == (LENGTH,) and (ids == run.positions).all()
    )
    return min((len(parts.model.get_parameter(name)) for name in by_place), default=None)


def probe(parts: Parts, adapter: Adapter, dtype: torch.dtype | None, device: torch.device) -> Wiring:
    """Leaves the model as it is. `dtype` is the weights' when they compute, if not their own."""
    with torch.no_grad(), seeded(device):
        run, again, shorter = (_Run(parts, adapter, dtype, device, n) for n in (LENGTH, LENGTH, OTHER_LENGTH))
    _check_calls(parts, run)
    blocks, last = _blocks(parts, run, again, shorter), run.results[-1][0]
    final = run.ends["norm"][0] if parts.norm else next(x for x in last if isinstance(x, Tensor))
    blocks[-1].handed_on = [_source(final, last, str(parts.spec.norm))]
    scales, other = (_around_head(r, blocks[-1].handed_on[0]) for r in (run, again))
    if scales[1:] != other[1:] or abs(scales[0] / other[0] - 1) > 1e-2:
        raise PlanError("The model uses weights after its blocks that are in neither its norm nor its head.")
    lookups, positions = set(run.tables) - run.uses, _learned_positions(parts, run)
    return Wiring(blocks, _carried(final, "The last block's result"), *scales, lookups, positions, run.output)
