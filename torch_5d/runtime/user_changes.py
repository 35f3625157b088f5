"""What the user has done to the model since `parallelize`. Each call follows it, or refuses it by name."""

import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torch_5d.core import compat, hf_compat, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.hook_reach import HookReach
from torch_5d.models import tiled_mlps
from torch_5d.models.hf import families
from torch_5d.models.verify import alterations, own_loss
from torch_5d.runtime.hooks import CheckedHook, HookState
from torch_5d.runtime.program import Program
from torch_5d.zero.weight import Weight

_SAMPLED = 64  # numbers of each shard
_METHODS = "forward", hf_compat.LOSS_FUNCTION
_OF_THE_LOSS = re.compile("loss|logit|smoothing")  # keys of a config
_IN_PLACE = "Change it in place, as with copy_, or before parallelize."


class UserChanges:
    """It runs in every call, so it compares flat lists, and looks for names only once they differ."""

    def __init__(self, program: Program) -> None:
        self.program, model = program, program.parts.model
        modules = dict(model.named_modules())
        kinds = compat.parameters, compat.children
        self._tables = [(name, table(module)) for name, module in modules.items() for table in kinds]
        self._views = [table.values() for _, table in self._tables]
        self._before = [dict(table) for _, table in self._tables]
        self._contents = self._flat()
        self._attributes = {name: vars(module) for name, module in modules.items()}
        self._methods = self._own_methods()
        config: Any = program.adapter.config
        settings = vars(config.get_text_config()) if families.is_transformers(program.parts.core) else {}
        self._config = [(settings, key, x) for key, x in settings.items() if _OF_THE_LOSS.search(key)]
        self._owned = [(w, w.parameter) for w in program.zero.weights if w.parameter is not None]
        # Assigning to `.data` swaps a DTensor's empty storage, and leaves its shard as it was.
        self._storages = [parameter.untyped_storage() for _, parameter in self._owned]
        self._hooks_seen = -1
        self._trainable = [weight.trainable for weight, _ in self._owned]
        self._found_hooks: list[alterations.Hook] = []
        self.hooks = HookState()

    def _flat(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _own_methods(self) -> list[Any]:
        return [attributes.get(key) for attributes in self._attributes.values() for key in _METHODS]

    def check(self) -> None:
        """Raises `ValueError` for what cannot be followed."""
        now = self._flat()
        if len(now) != len(self._contents) or not all(map(operator.is_, now, self._contents)):
            name = next(self._replaced())
            raise ValueError(f"{name} was added, tied, replaced or removed after parallelize. {_IN_PLACE}")
        if any(replaced := list(map(operator.is_not, self._own_methods(), self._methods))):
            name, key = next(itertools.compress(itertools.product(self._attributes, _METHODS), replaced))
            raise ValueError(
                f"The {key.lstrip('_')} of {name or 'the model'} was replaced after parallelize, which "
                "splits and fuses the model as it finds it. Replace it before, or use a hook or a loss_fn."
            )
        for settings, key, before in self._config:
            if settings.get(key) != before:
                raise ValueError(f"config.{key} was changed after parallelize, which read it. Set it before.")
        for (weight, parameter), storage in zip(self._owned, self._storages, strict=True):
            if parameter.untyped_storage() is not storage or not compat.local(parameter).is_set_to(
                weight.shard
            ):
                raise ValueError(f"{weight.name} was moved, cast or replaced after parallelize. {_IN_PLACE}")
            if parameter.requires_grad and not weight.trainable:
                self._check_thawed(weight)
        self._trainable = [parameter.requires_grad for _, parameter in self._owned]
        if self._hooks_seen != RemovableHandle.next_id:  # It counts every hook that was ever registered.
            self._check_hooks()
            self._hooks_seen = RemovableHandle.next_id

    def _replaced(self) -> Iterator[str]:
        for (name, table), before in zip(self._tables, self._before, strict=True):
            for key, old in itertools.zip_longest(table, before):
                if key != old or table[key] is not before[key]:
                    yield f"{name}.{old or key}".lstrip(".")

    def _check_thawed(self, weight: Weight) -> None:
        way_out = "Pass it in trainable, and freeze it afterwards for as long as you like."
        if len(weight.holders) > 1:
            raise ValueError(
                f"{weight.name} was frozen when parallelize copied it to another pipeline rank. {way_out}"
            )
        if weight.dtype.itemsize < 4 <= (self.program.plan.master_dtype or torch.float32).itemsize:
            raise ValueError(
                f"{weight.name} was frozen at parallelize, so it has no master copy in fp32, and in "
                f"{weight.dtype} most updates would round to nothing. {way_out}"
            )

    def _check_hooks(self) -> None:
        parts, plan, axes = self.program.parts, self.program.plan, self.program.axes
        hooks = list(alterations.hooks(parts.model))
        faults = [alterations.global_hook_fault(), *(alterations.hook_fault(parts, plan, x) for x in hooks)]
        faults += [
            alterations.gradient_hook_fault(weight.name, parameter) for weight, parameter in self._owned
        ]
        if fault := next(filter(None, faults), None):
            raise ValueError(fault)
        split = " and ".join(
            f"{name}={x.size}" for name, x in (("tp", axes.tp), ("cp", axes.cp)) if x.size > 1
        )
        for hook in hooks:
            if not isinstance(function := hook.table[hook.key], CheckedHook):
                hook.table[hook.key] = CheckedHook(function, hook, split, self.hooks)
        self._found_hooks = hooks

    @property
    def hooked(self) -> list[alterations.Hook]:
        """The user's hooks, as of the last check, that have not been removed."""
        return [hook for hook in self._found_hooks if hook.key in hook.table]

    @property
    def hook_reach(self) -> HookReach:
        return tiled_mlps.reach_of_hooks(self.program.parts, {hook.module_name for hook in self.hooked})

    @property
    def frozen_checksum(self) -> int:
        return hash(tuple(self._trainable))

    def frozen(self) -> list[str]:
        return [weight.name for weight, parameter in self._owned if not parameter.requires_grad]

    def follow(self) -> None:
        """Takes note of what was frozen or thawed, once the ranks of the stage have agreed on it."""
        for (weight, _), trainable in zip(self._owned, self._trainable, strict=True):
            if len(weight.holders) == 1:
                weight.trainable = trainable

    def weights_mark(self) -> tuple[list[int], Tensor]:
        """Fused optimizers and writes to `.data` leave the versions alone, so it has some values too."""
        shards = [weight.shard.view(-1) for weight, _ in self._owned]
        samples = [x[:: max(len(x) // _SAMPLED, 1) | 1] for x in shards]
        versions = [compat.version(parameter) for _, parameter in self._owned]
        return versions, torch.cat(samples) if samples else torch.empty(0)

    def changed_since(self, mark: tuple[list[int], Tensor]) -> bool:
        """On any rank."""
        versions, samples = self.weights_mark()
        same = torch.isclose(samples, mark[1], rtol=0, atol=0, equal_nan=True).all()
        changes = (~same).long() + int(versions != mark[0])
        return bool(collectives.all_reduce(changes.to(self.program.axes.device), mesh.world()))


def check_wrapper(model: nn.Module, called: bool) -> None:
    """What is set on the parallel model itself. Its hooks run only when it is `called`."""
    for key in ["loss_function"] if called else ["loss_function", "forward"]:
        if key in vars(model):
            raise ValueError(f"The model's {key} was set after parallelize. {own_loss.WAY_OUT}")
    if not called and (kinds := [kind for kind, table in compat.hook_tables(model).items() if table]):
        raise ValueError(
            f"The model has a {kinds[0]}, which runs only when the model is called. Remove it, or put it on "
            "a block."
        )
