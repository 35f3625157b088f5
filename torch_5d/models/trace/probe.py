"""Learns a model's wiring by running its forward around stubs, and refuses what a stage could not repeat.

Two runs with different random weights show which arguments of a block depend on weights. A third, of
another length, shows which dimensions run along the sequence.
"""

import re
from typing import Any

import torch
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.core.patch import parameter_slots
from torch_5d.core.segments import ENTRY
from torch_5d.models.hf.shared_states import is_shared
from torch_5d.models.hf.structure import Task
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace import logits, tail
from torch_5d.models.trace.forward_trace import LENGTH, ROWS, ForwardTrace, Setting
from torch_5d.models.trace.stubs import seeded
from torch_5d.models.trace.wiring import BlockWiring, CarriedTensor, Passed, Wiring

OTHER_LENGTH = 3
_CROSS_ATTENTION = re.compile(r"\.(encoder_attn|crossattention)\w*\.")  # which nothing is given to attend to


def _differs(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and not torch.equal(a.nan_to_num(), b.nan_to_num())


def is_by_token(x: Any) -> bool:
    return isinstance(x, Tensor) and x.shape[:2] == (ROWS, LENGTH)


def _carried(x: Tensor, shorter: Tensor, what: str) -> CarriedTensor:
    if not is_by_token(x) or x.shape[2:] != shorter.shape[2:]:
        raise PlanError(
            f"{what} is not laid out as [batch, sequence, ...]: it is {tuple(x.shape)} for {ROWS} sequences "
            f"of {LENGTH} tokens. Activations between blocks must be, so that they can be split and sent."
        )
    return CarriedTensor(tuple(x.shape[2:]), x.dtype, is_shared(x))


def _not_returned(taker: str) -> PlanError:
    return PlanError(
        f"The model computes an input of {taker} between its blocks, where no pipeline stage runs. "
        "Move that computation into a block."
    )


class _Flow:
    """Follows each tensor that depends on weights from the segment that makes it to its last use."""

    def __init__(
        self, parts: ModelParts, run: ForwardTrace, again: ForwardTrace, shorter: ForwardTrace
    ) -> None:
        self.run, self.names = run, list(parts.blocks)
        self.kinds: dict[int, CarriedTensor] = {}  # by id, as are the next two
        self.makers: dict[int, int] = {}  # a block, or -1 for the entry
        self.last_taken: dict[int, int] = {}
        self.entry: list[tuple[int, int]] = []
        self.along: list[dict[int, tuple[int, ...]]] = []
        for index, name in enumerate(self.names):
            self.along.append({})
            calls = (r.calls[index].leaves for r in (run, again, shorter))
            for i, (x, y, z) in enumerate(zip(*calls, strict=True)):
                if id(x) in run.made or _differs(x, y):
                    self.take(x, z, index, i, name)
                elif isinstance(x, Tensor):
                    sizes = enumerate(zip(x.shape, z.shape, strict=True))
                    self.along[-1][i] = tuple(d for d, both in sizes if both == (LENGTH, OTHER_LENGTH))
            for x in run.results[index].leaves:
                if id(x) in run.made:
                    self.makers.setdefault(id(x), index)

    def take(self, x: Tensor, shorter: Tensor, block: int, argument: int, taker: str) -> None:
        if id(x) not in self.makers:
            if id(x) in self.run.made or block == len(self.names):
                raise _not_returned(taker)
            self.makers[id(x)] = -1
            self.entry.append((block, argument))
        self.kinds[id(x)], self.last_taken[id(x)] = _carried(x, shorter, f"An input of {taker}"), block

    def entering(self, block: int) -> list[int]:
        return [x for x in self.kinds if self.makers[x] < block <= self.last_taken[x]]

    def wiring(self, index: int) -> BlockWiring:
        arguments, (results, structure, overwrites) = self.run.calls[index], self.run.results[index]
        entering, along = self.entering(index), self.along[index]
        carried = {i: entering.index(id(x)) for i, x in enumerate(arguments.leaves) if id(x) in entering}
        fixed = {id(arguments.leaves[i]): Passed(i) for i in along}
        kinds = [
            fixed.get(id(x))
            or (CarriedTensor(tuple(x.shape[2:]), x.dtype, is_shared(x)) if is_by_token(x) else x)
            for x in results
        ]
        handed_on = [[*map(id, results), *entering].index(x) for x in self.entering(index + 1)]
        inputs = [self.kinds[x] for x in entering]
        return BlockWiring(inputs, carried, along, kinds, structure, handed_on, arguments, overwrites)


def _check_calls(parts: ModelParts, run: ForwardTrace) -> None:
    spec = parts.spec
    looked_up = (parts.model.get_parameter(name) is parts.embedding.weight for name in run.tables)
    called = {
        spec.embedding: parts.task is Task.IMAGE or any(looked_up),
        spec.blocks: len(run.calls) == len(parts.blocks),
        spec.norm: "norm" in run.ends or not spec.norm,
        spec.head: "head" in run.ends,
    }
    if missed := [name for name, seen in called.items() if not seen]:
        raise PlanError(f"The model's forward does not call all of {missed[0]}, which its spec names.")
    slots = {name: slot for name, slot, _ in parameter_slots(parts.model)}
    early = {slot for name, slot in slots.items() if parts.segment(name) == ENTRY}  # A module may be shared.
    strays = [name for name in {*run.uses, *run.tables} if slots[name] not in early]
    if strays := sorted(strays + [name for name in run.late if parts.segment(name) != parts.exit]):
        raise PlanError(
            f"The model uses {strays[0]} outside its own block, norm or head. Move that use there."
        )


def _sort_weights(parts: ModelParts, run: ForwardTrace) -> None:
    """A derived spec names no norm: what the forward uses after its blocks takes that place."""
    parts.late = set()
    parts.late = {name for name in run.late if parts.segment(name) == ENTRY}
    used = {*run.uses, *run.tables}
    for name, _, _ in parameter_slots(parts.model):
        early = parts.segment(name) == ENTRY and parts.task is not Task.IMAGE
        if (early and name not in used) or _CROSS_ATTENTION.search(name):
            parts.unused.add(name)


def _leaving(parts: ModelParts, run: ForwardTrace) -> list[int]:
    """Which of the last block's results the last segment takes."""
    results = run.results[-1].leaves
    tensors = [i for i, x in enumerate(results) if isinstance(x, Tensor)]
    if parts.derived:
        found = [i for i in tensors if id(results[i]) in run.read_late and id(results[i]) in run.made]
    else:
        found = [i for i in tensors if not parts.norm or results[i] is run.ends["norm"][0]][:1]
    if not found:
        raise _not_returned(parts.spec.norm or parts.spec.head)
    return found


def _around_head(parts: ModelParts, run: ForwardTrace, final: int) -> tuple[float, float, float | None]:
    normed = run.ends["norm"][1] if "norm" in run.ends else run.results[-1].leaves[final]
    taken, given = run.ends["head"]
    scale = 1.0 if parts.derived else logits.hidden_scale(normed, taken)
    found = run.setting.adapter.logits(run.output)
    if parts.task is Task.LAST:
        logits.check_last(given, found, run.inputs.ids != parts.core.config.get_text_config().pad_token_id)
        return scale, 1.0, None
    return scale, *logits.scale_and_cap(given, found)


def _learned_positions(parts: ModelParts, run: ForwardTrace) -> int | None:
    """Some tables start with rows for padding."""
    sizes = []
    for name, ids in run.tables.items():
        if ids.shape[-1:] == (LENGTH,) and ((first := ids.reshape(-1, LENGTH)[0]).diff() == 1).all():
            sizes.append(len(parts.model.get_parameter(name)) - int(first[0]))
    return min(sizes, default=None)


def probe(setting: Setting) -> Wiring:
    """Leaves the model as it is. For a derived spec, it sorts the weights in `setting.parts`."""
    parts = setting.parts
    with torch.no_grad(), seeded(setting.device):
        run, again, shorter = (
            ForwardTrace(setting, setting.inputs(n)) for n in (LENGTH, LENGTH, OTHER_LENGTH)
        )
    if parts.derived:
        _sort_weights(parts, run)
    _check_calls(parts, run)
    flow, leaving, count = _Flow(parts, run, again, shorter), _leaving(parts, run), len(parts.blocks)
    for i in leaving:
        flow.take(run.results[-1].leaves[i], shorter.results[-1].leaves[i], count, i, parts.spec.head)
    scales, other = (_around_head(parts, r, leaving[0]) for r in (run, again))
    if scales[1:] != other[1:] or abs(scales[0] / other[0] - 1) > 1e-2:
        raise PlanError("The model uses weights after its blocks that are in neither its norm nor its head.")
    wiring = Wiring(
        [flow.wiring(index) for index in range(count)],
        flow.entry,
        [flow.kinds[x] for x in flow.entering(count)],
        *scales,
        lookups=set(run.tables) - run.uses,
        read=run.uses,
        positions=_learned_positions(parts, run),
        output=run.output,
    )
    if parts.derived:
        with torch.no_grad(), seeded(setting.device):
            evaluation = ForwardTrace(setting, setting.inputs(LENGTH), training=False)
            _check_calls(parts, evaluation)
            tail.check(setting, wiring, evaluation)
    return wiring
