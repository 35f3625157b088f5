"""Whether a document gets the same results wherever it lies: in any row, at any place, beside any others."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.patch import Change, patched
from torch_5d.models.adapter import Inputs
from torch_5d.models.hf.adapter import MaskRule
from torch_5d.models.hf.structure import Task
from torch_5d.models.trace.forward_trace import LENGTH, ForwardTrace, Setting
from torch_5d.models.trace.stubs import Enough, close, decoys, forgetting, seeded, stubs
from torch_5d.models.trace.wiring import Wiring
from torch_5d.models.verify.block import KEPT, PLACES, BlockVerifier, kinds, token_by_token

_RATE = re.compile("drop|jitter|noise")  # in the name of a module's number
_LONG = 2**20 + 1  # tokens
_NOT_CAUSAL = "its attention is not causal"
_COUNTS = "takes a token's position from its place in the row"


@dataclass
class Movability:
    fixed: str | None = None  # why the rows must be computed as they are given
    windowed: bool = False  # whether attention counts the distance between places
    recurrent: bool = False  # whether a document's tokens meet outside attention too
    rates: list[tuple[nn.Module, str]] = field(default_factory=list)  # attributes that turn dropout on
    draws: bool = False  # whether it draws random numbers in training even with none of those set


class _Draws(compat.TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **kwargs or {})


def find(setting: Setting, wiring: Wiring, maskable: bool, wanted: bool) -> Movability:
    if not wanted:
        return Movability("the plan has repack=False")
    parts, adapter = setting.parts, setting.adapter
    rules = [x for block in wiring.blocks for x in block.example.leaves if isinstance(x, MaskRule)]
    found = Movability(_fixed_by_kind(setting, wiring, maskable, rules), any(rule.window for rule in rules))
    found.recurrent = adapter.recurrent
    found.rates = [(module, key) for module in parts.model.modules() for key in _rates(module)]
    if found.fixed or adapter.verified:
        return found
    draws, quiet = _Draws(), [(vars(module), key, 0.0) for module, key in found.rates]
    with patched(quiet):
        found.fixed = _fixed_by_entry(setting, wiring, draws)
        for trial, _ in kinds(setting, wiring):
            with trial.ready():
                found.fixed = found.fixed or _fixed_by_block(trial, draws)
    found.draws = draws.seen
    return found


def _rates(module: nn.Module) -> list[str]:
    numbers = (key for key, x in vars(module).items() if type(x) in (int, float))
    return [key for key in numbers if _RATE.search(type(module).__name__.lower() if key == "p" else key)]


def _fixed_by_kind(setting: Setting, wiring: Wiring, maskable: bool, rules: list[MaskRule]) -> str | None:
    parts, adapter = setting.parts, setting.adapter
    if parts.task is not Task.NEXT and not adapter.by_token:
        return "it is an encoder, or pools a whole row"
    if adapter.verified and not all(rule.causal for rule in rules):
        return _NOT_CAUSAL
    if not maskable or wiring.ends_whole:
        return "it mixes tokens outside attention, or builds its own attention mask"
    if "position_ids" not in adapter.arguments and not adapter.by_token:
        return "its forward takes no position_ids"
    if parts.derived and not adapter.by_token:
        return f"it {_COUNTS}, or reads the whole row"
    if any(len(dims) > 1 for block in wiring.blocks for dims in block.along.values()):
        return "it builds a table with the square of a row's length"
    return None


def _fixed_by_block(trial: BlockVerifier, draws: _Draws) -> str | None:
    options = []

    def attention(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        options.append(given)
        return token_by_token(q, k, v)

    training: list[Change] = [(vars(module), "training", True) for module in trial.modules.values()]
    with patched(training), draws:
        trial.run(trial.wiring.example, attention)
    draws.seen |= any(given.get("dropout") for given in options)
    if not all(given["causal"] for given in options):
        return _NOT_CAUSAL
    return None if trial.cuttable() else f"{trial.name} {_COUNTS}"


def _fixed_by_entry(setting: Setting, wiring: Wiring, draws: _Draws) -> str | None:
    """A packed row is longer than any that was given. Only a run without data can try one."""
    if not setting.adapter.by_token and not _enters_by_token(setting, wiring):
        return f"it {_COUNTS}, or mixes tokens before its blocks"
    _enters(setting, LENGTH, draws)
    empty = setting._replace(device=torch.device("meta"))
    # transformers' own code often reads values, and limits only the positions.
    if not _enters(empty, _LONG) and (_enters(empty, LENGTH) or not setting.adapter.by_token):
        return "its forward may limit a row's length"
    return None


def _enters(setting: Setting, length: int, mode: Any = None) -> bool:
    """Whether the forward gets to its first block, in training."""

    def stop(*_: Any) -> None:
        raise Enough

    parts, ids = setting.parts, torch.zeros(1, length, dtype=torch.long, device=setting.device)
    with torch.no_grad(), seeded(torch.device("cpu") if ids.is_meta else ids.device), forgetting(parts.model):
        changes = setting.state(parts.model, parts.container, training=True)
        changes += decoys(parts.container) + stubs(parts.container, stop)
        try:
            with patched(changes), torch.device(setting.device), mode or contextlib.nullcontext():
                setting.adapter.run(Inputs(ids, ids, None, {}))
        except Enough:
            return True
        except Exception:  # A model refuses in its own way.
            return False
    return False


def _enters_by_token(setting: Setting, wiring: Wiring) -> bool:
    """Whether what precedes the blocks gives a few tokens what it gives them among all."""
    ids, positions, *_ = setting.inputs(LENGTH)
    assert positions is not None

    def arguments(kept: slice, cut: bool) -> Iterator[Tensor]:
        with torch.no_grad(), seeded(setting.device):
            run = ForwardTrace(setting, Inputs(ids[:, kept], positions[:, kept], None, {}), training=False)
        for block, call in zip(wiring.blocks, run.calls, strict=True):
            for i, x in enumerate(call.leaves):
                if isinstance(x, Tensor) and id(x) not in run.made:
                    yield block.cut(i, x, PLACES) if cut else x

    return all(map(close, arguments(slice(None), cut=True), arguments(KEPT, cut=False)))
