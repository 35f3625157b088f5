"""One run of a model's forward on a few tokens, with random weights and around stubs for its blocks."""

import re
from collections import UserDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, parameter_slots, patched
from torch_5d.models.adapter import Inputs, ModelAdapter
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace import logits
from torch_5d.models.trace.stubs import Arguments, decoys, forgetting, stubs, trial_state
from torch_5d.models.trace.wiring import Passed

ROWS, LENGTH = 2, 5
_NUMBERING = re.compile(r"idx|index|^layer(_id|_num|_number)?$")


class Setting(NamedTuple):
    parts: ModelParts
    adapter: ModelAdapter
    dtype: torch.dtype | None  # of the weights when they compute, if not their own
    device: torch.device
    alike: dict[Any, Any]  # each kind of block's results, for each length

    def inputs(self, length: int) -> Inputs:
        """For a derived spec they have padding, without which a model may make no mask."""
        places = torch.arange(ROWS * length, device=self.device).view(ROWS, length)
        if not self.parts.derived:
            return Inputs(places % 2, places % length, None, {})
        # The lowest ids are often special.
        return Inputs(places % 3 + 4, None, places == ROWS * length - 1, {})

    def block_state(self, block: nn.Module) -> list[Change]:
        """What a block needs for a trial run. Its experts, which are ours to run, just pass tokens on."""
        experts = [module for module in block.modules() if module in self.parts.experts.values()]
        idle: list[Change] = [(vars(module), "forward", passing) for module in experts]
        return self.state(block, None, training=False) + idle + [(vars(self.adapter), "trial", True)]

    def without_late_hooks(self) -> list[Change]:
        """A stage calls the norm with its hooks, so what they do is no part of the model's wiring."""
        return [*compat.without_forward_hooks(self.parts.norm)] if self.parts.norm else []

    def state(self, module: nn.Module, skip: nn.Module | None, training: bool) -> list[Change]:
        return trial_state(
            module, skip, self.dtype, self.device, training, self.parts.kept_in_fp32(self.dtype)
        )


def passing(*args: Any, **kwargs: Any) -> Tensor:
    x, *choices = (*args, *kwargs.values())
    if any(y.shape[:-1].numel() != x.shape[:-1].numel() for y in choices):
        raise ValueError("the router and the experts get different tokens")
    return x.clone()


def signature(block: nn.Module, arguments: Arguments) -> tuple[Any, ...]:
    """Equal for blocks that are built and called alike, of which one stands for all."""
    shapes = tuple((name, weight.shape) for name, weight in block.named_parameters())
    plain = bool | int | str | None
    settings = tuple(
        (
            type(module),
            *(x for key, x in vars(module).items() if isinstance(x, plain) and not _NUMBERING.search(key)),
        )
        for module in block.modules()
    )
    return shapes, settings, tuple(type(x) for x in arguments.leaves)


class _Unread(UserDict[Any, Any]):
    """In place of a mapping that blocks share. They may write to it, as long as none reads from it."""

    def __contains__(self, key: Any) -> bool:
        raise PlanError(
            "A block reads keys and values that an earlier block left in a shared mapping. Pipeline stages "
            "pass on only what blocks return, so such sharing is not supported."
        )

    __getitem__ = __contains__


class _Results(NamedTuple):
    leaves: list[Any]
    structure: Any
    overwrites: bool


class ForwardTrace(TorchFunctionMode):
    """What the forward pass did."""

    def __init__(self, setting: Setting, inputs: Inputs, training: bool = True) -> None:
        super().__init__()
        self.setting, self.inputs, self.alike, parts = setting, inputs, setting.alike, setting.parts
        self.blocks = list(parts.blocks.values())
        self.calls: list[Arguments] = []
        self.results: list[_Results] = []
        self.ends: dict[str, tuple[Tensor, Tensor]] = {}  # the input and output of the norm and the head
        self.uses: set[str] = set()  # weights that are used other than as an embedding
        self.tables: dict[str, Tensor] = {}  # and those that are, with their indices
        self.late: set[str] = set()  # weights that are used between the last block and the head
        self.read_late: set[int] = set()  # and the ids of all tensors that are
        self.made: dict[int, Tensor] = {}  # by id, what was computed from blocks' results
        self.versions: dict[int, int] = {}
        changes = setting.state(parts.model, parts.container, training)
        changes += decoys(parts.container)
        changes += [(vars(parts.head), "forward", self._head)]
        changes += [(vars(parts.norm), "forward", self._norm)] if parts.norm else []
        changes += setting.without_late_hooks()
        self.state = changes
        modules = dict(parts.model.named_modules())
        with patched(changes), forgetting(parts.model):
            self.names: dict[int, list[str]] = {}
            for name, _, weight in parameter_slots(parts.model):
                self.names.setdefault(id(weight), []).append(name)
            with patched(stubs(parts.container, self._block)), self:
                self.output = setting.adapter.run(inputs)
            for name, module in parts.model.named_modules():
                if modules.get(name, module) is not module:
                    raise PlanError(
                        f"The model replaces its module {name} in its forward. Do that before parallelize."
                    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        late = (
            self.setting.parts.derived and len(self.results) == len(self.blocks) and "head" not in self.ends
        )
        if func is F.embedding and id(args[1]) in self.names and not late:
            self.tables |= dict.fromkeys(self.names[id(args[1])], args[0])
            return args[1][args[0] % len(args[1])]
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | None) and not isinstance(result, torch.Size):
            given = list(_ids((args, kwargs)))
            (self.late if late else self.uses).update(n for x in given for n in self.names.get(x, ()))
            self.read_late.update(given if late else ())
            if not self.made.keys().isdisjoint(given):
                self._note([args[0]] if result is None else compat.flatten(result)[0])
        return result

    def _note(self, leaves: Iterable[Any]) -> None:
        self.made |= {id(x): x for x in leaves if isinstance(x, Tensor)}

    def _fresh(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        values = torch.randn(like.shape, device="cpu")
        return (values if like.is_floating_point() else values > 0).to(like.device, like.dtype)

    def _block(self, index: int, arguments: Arguments) -> Any:
        with compat.without_top_function_mode():
            return self._answer(index, arguments)

    def _answer(self, index: int, arguments: Arguments) -> Any:
        if index != len(self.calls):
            raise PlanError(
                f"The model calls block {index} out of turn: it repeats, skips or reorders its blocks, and "
                "pipeline stages call each once, in order."
            )
        if any(self.versions.get(id(x), v) != v for x, v in _versions(arguments.leaves)):
            raise PlanError(
                f"The model modifies a block's output in place before block {index}. Move that into a block."
            )
        self.calls.append(arguments)
        if self.setting.adapter.verified:
            found = _Results(*compat.flatten(arguments.leaves[0]), False)
        else:
            if (key := (self.inputs.ids.size(1), signature(self.blocks[index], arguments))) not in self.alike:
                self.alike[key] = self._real(self.blocks[index], arguments)
            found = self.alike[key]
        leaves = [
            arguments.leaves[x.argument] if isinstance(x, Passed) else self._fresh(x) for x in found.leaves
        ]
        new = [x for x, kind in zip(leaves, found.leaves, strict=True) if not isinstance(kind, Passed)]
        self._note(new)
        self.versions |= {id(x): version for x, version in _versions(new)}
        self.results.append(found._replace(leaves=leaves))
        return compat.unflatten(leaves, found.structure)

    def _real(self, block: nn.Module, arguments: Arguments) -> _Results:
        given = [_Unread() if isinstance(x, UserDict) else x for x in arguments.leaves]
        given = [x.clone() if isinstance(x, Tensor) else x for x in given]
        args, kwargs = compat.unflatten(given, arguments.structure)
        before = _versions(given)
        with patched(self.setting.block_state(block)), self.setting.adapter.around_block(None):
            leaves, structure = compat.flatten(block.forward(*args, **kwargs))
        if list(map(id, compat.flatten((args, kwargs))[0])) != list(map(id, given)):
            raise PlanError(
                f"{type(block).__name__} modifies a list or dict among its arguments. Pipeline stages pass "
                "on only what blocks return, so return the new values instead."
            )
        changed = {id(x) for x, version in before if compat.version(x) != version}
        places = {id(x): i for i, x in enumerate(given) if isinstance(x, Tensor) and id(x) not in changed}
        return _Results(
            [Passed(places[id(x)]) if id(x) in places else x for x in leaves], structure, bool(changed)
        )

    def _norm(self, x: Tensor) -> Tensor:
        self.ends["norm"] = x, self._fresh(x)
        return self.ends["norm"][1].clone()

    def _head(self, x: Tensor) -> Tensor:
        self.read_late.add(id(x))
        self.ends["head"] = x, x
        self.ends["head"] = x, logits.ramp(x, self.setting.parts.outputs)
        return self.ends["head"][1].clone()


def _ids(tree: Any) -> Iterator[int]:
    for x in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(x, Tensor):
            yield id(x)
        elif isinstance(x, list | tuple | dict):
            yield from _ids(x)


def _versions(leaves: Iterable[Any]) -> list[tuple[Tensor, int]]:
    return [(x, compat.version(x)) for x in leaves if isinstance(x, Tensor)]
