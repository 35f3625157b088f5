"""Completes the spec of a model from transformers by trials, and keeps only what they show to be exact."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_5d.context.tokens import Tokens
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside
from torch_5d.core.patch import patched
from torch_5d.models.adapter import Attention, Inputs, ModelAdapter
from torch_5d.models.hf import heads, lora, quirks
from torch_5d.models.hf.masks import MaskRule
from torch_5d.models.hf.structure import Task
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace import data_flow, head_slices
from torch_5d.models.trace.forward_trace import LENGTH, ForwardTrace, Setting
from torch_5d.models.trace.probe import is_by_token, probe
from torch_5d.models.trace.stubs import Arguments, close, seeded
from torch_5d.models.trace.wiring import Wiring
from torch_5d.models.verify import token_mixers
from torch_5d.models.verify.block import KEPT, MISFITS, PLACES, BlockVerifier, kinds
from torch_5d.models.verify.tensor_parallel import tensor_fault
from torch_5d.models.verify.token_mixers import Mixers
from torch_5d.tensor import Region, Row
from torch_5d.tensor.plan import TensorPlan


def derive(
    parts: ModelParts, device: torch.device, cp: int, tp: int, sequence_parallel: bool
) -> tuple[ModelAdapter, Wiring | None]:
    """Fills in `parts.tensor`. Trials are in fp32, which shows what a smaller dtype would round away.

    The wiring is that of the model in fp32, if the trials ran it just as it will run.
    """
    with patched(lora.unwrapped(parts.model)):
        bare = ModelParts(parts.model) if parts.wrapped else parts
        bare.tensor = parts.tensor
        own = Setting(bare, parts.adapter("eager"), torch.float32, device, {})
        with patched(own.adapter.changes()):
            wiring = probe(own)
        setting, wiring, mixers = _with_our_attention(own, wiring) or (own, wiring, {})
        with patched(setting.adapter.changes()):
            for trial, alike in kinds(setting, wiring) if cp * tp > 1 else ():
                with trial.ready():
                    mixed = mixers.get(trial.name) or token_mixers.find(trial)
                    _plan(trial, alike, mixed, cp, tp, sequence_parallel)
    parts.adapt_tensor_plan()
    adapter = setting.adapter if setting.adapter.takes_attention else parts.adapter(None)
    return adapter, wiring if adapter.takes_attention and not parts.wrapped else None


def _with_our_attention(own: Setting, own_wiring: Wiring) -> tuple[Setting, Wiring, dict[str, Mixers]] | None:
    """If the model computes with it what it computes with its own eager attention."""
    ours = own._replace(adapter=own.parts.adapter(), alike={})
    try:
        with patched(ours.adapter.changes()):
            wiring = probe(ours)
            alike = kinds(ours, wiring)
            trials = [trial for trial, _ in alike]
            found = [_attended(trial) for trial in trials]
    except Exception:  # A model that does more with its masks fails in ways of its own.
        return None
    order, attends = list(own.parts.blocks), False
    for trial, (results, mixed) in zip(trials, found, strict=True):
        theirs = BlockVerifier(own, trial.name, own_wiring.blocks[order.index(trial.name)])
        pairs = zip(theirs.wiring.carried, trial.wiring.carried, strict=True)
        given = {a: trial.wiring.example.leaves[b] for a, b in pairs}
        leaves, structure = theirs.wiring.example
        with patched(own.adapter.changes()), theirs.ready():
            expected = theirs.run(Arguments([given.get(i, x) for i, x in enumerate(leaves)], structure))
        if any(isinstance(x, MaskRule) and x.indexed for x in trial.wiring.example.leaves):
            # Padding selects no key, and what it then gets means nothing.
            results, expected = ([y.flatten(0, 1)[:-1] for y in ys] for ys in (results, expected))
        if not all(map(close, results, expected)) or set(mixed.whole) & set(mixed.attending):
            return None
        attends |= bool(mixed.attending or mixed.scanning)
    if not attends:
        return None
    rules = [x for block in wiring.blocks for x in block.example.leaves if isinstance(x, MaskRule)]
    ours.adapter.recurrent = any(mixed.scanning for _, mixed in found)
    ours.adapter.recurrent |= any(rule.indexed or rule.chunk for rule in rules)
    ours.adapter.recurrent |= bool(quirks.without_counting(own.parts.model))
    if own.parts.task is not Task.IMAGE:
        with patched(ours.adapter.changes()):
            _try_entry_by_token(ours, wiring, mixing=any(mixed.whole for _, mixed in found))
    for (trial, names), (_, mixed) in zip(alike, found, strict=True):
        if _splits_by_document(trial, mixed):
            ours.adapter.apart |= {b + name.removeprefix(trial.name) for b in names for name in mixed.whole}
        else:
            ours.adapter.enters_by_token = False
    return ours, wiring, {trial.name: mixed for trial, (_, mixed) in zip(trials, found, strict=True)}


def _splits_by_document(trial: BlockVerifier, mixed: Mixers) -> bool:
    """Whether the modules that need whole rows take what can be cut into documents, and give one result."""
    if not mixed.whole:
        return True
    with patched(trial.setting.adapter.changes()), trial.ready():
        calls = [call for calls in trial.watch(mixed.whole)[1].values() for call in calls]
    by_token = all(set(dims) <= {1} for dims in trial.wiring.along.values())
    return by_token and all(
        [*map(is_by_token, call.results)] == [True] + [False] * (len(call.results) - 1) for call in calls
    )


def _attended(trial: BlockVerifier) -> tuple[list[Tensor], Mixers]:
    padding = None if trial.parts.task is Task.IMAGE else trial.setting.inputs(LENGTH).padding
    attention = Attention(Tokens(None, LENGTH, padding=None if padding is None else padding.cpu()), 0)
    with trial.ready():
        results, seen = trial.watch(trial.modules.keys() - {trial.name}, attention)
        mixed = token_mixers.find(trial)
    for name, module in trial.modules.items():
        # An indexer, say, that only a longer sequence would call on.
        idle = not seen.get(name, True) and any(True for _ in module.parameters(recurse=False))
        idle &= not inside(name, mixed.recurrent)  # Its kernels read weights themselves.
        if idle and inside(name, mixed.attending) and f"{name}.weight" not in trial.parts.unused:
            mixed.whole += mixed.attending
    return results, mixed


def _try_entry_by_token(setting: Setting, wiring: Wiring, mixing: bool) -> None:
    """Notes whether what precedes the blocks gives a few tokens what it gives them among all."""
    ids = setting.inputs(LENGTH).ids
    positions = torch.arange(LENGTH, device=ids.device).expand_as(ids)

    def arguments(inputs: Inputs, cut: bool) -> Iterator[Any]:
        with torch.no_grad(), seeded(setting.device):
            run = ForwardTrace(setting, inputs, training=False)
        for block, call in zip(wiring.blocks, run.calls, strict=True):
            entry = [i for i, x in enumerate(call.leaves) if id(x) not in run.made]
            if setting.parts.task is Task.NEXT:  # BERT hands its blocks positions only if it was given some.
                absent = [i for i in entry if block.example.leaves[i] is None]
                absent = [i for i in absent if call.leaves[i] is None or call.leaves[i] is inputs.positions]
                entry = [i for i in entry if i not in absent]
            yield from (block.cut(i, call.leaves[i], PLACES) if cut else call.leaves[i] for i in entry)

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return close(a, b) or (len(a) == 1 and close(a.expand_as(b), b))
        return type(a) is type(b) and (not isinstance(a, MaskRule) or a == b)

    adapter = setting.adapter
    if "position_ids" in adapter.arguments or adapter.recurrent or adapter.position_tables:
        few = list(arguments(Inputs(ids[:, KEPT], positions[:, KEPT], None, {}), cut=False))
        adapter.enters_by_token = all(map(same, arguments(Inputs(ids, positions, None, {}), cut=True), few))
        adapter.counts_from_zero = all(map(same, arguments(Inputs(ids, None, None, {}), cut=True), few))
        padding = positions == 0
        if adapter.recurrent:  # Its layers are told which of a rank's tokens are padding.
            padding |= positions == KEPT.start
            few = list(arguments(Inputs(ids[:, KEPT], positions[:, KEPT], padding[:, KEPT], {}), cut=False))
        padded = arguments(Inputs(ids, None, padding, {}), cut=True)
        rules = [x for block in wiring.blocks for x in block.example.leaves if isinstance(x, MaskRule)]
        decodes = all(rule.causal for rule in rules) and not getattr(adapter.config, "type_vocab_size", 0)
        decodes = setting.parts.task is Task.NEXT or (decodes and not wiring.ends_whole)
        adapter.by_token = adapter.enters_by_token and not mixing and decodes
        adapter.by_token &= all(map(same, padded, few))


def _plan(
    trial: BlockVerifier, alike: list[str], mixed: Mixers, cp: int, tp: int, sequence_parallel: bool
) -> None:
    """Plans one block, and then those that are like it."""
    plan, chosen = trial.parts.tensor, []
    if tp > 1:
        for name, counts in mixed.recurrent.items():
            chosen += [] if name in mixed.attending else _sliced(trial, name, counts, tp)
        flow = data_flow.DataFlow(trial)
        for row, columns in flow.groups():
            if inside(row, mixed.recurrent.keys() - mixed.attending):
                continue
            within = [{name for name in mixed.whole if inside(x, {name})} for x in (row, *columns)]
            if columns and all(names == within[0] for names in within):
                guesses = data_flow.guesses(flow, row, columns, bool(within[0]))
                chosen += [guess for guess in [_first_exact(trial, guesses, tp)] if guess]
        for name in sorted(set(mixed.whole) - {*mixed.attending, *mixed.recurrent}):
            counts = heads.stated_heads(trial.modules[name], getattr(trial.parts.core, "config", None))
            if counts and not any(inside(x, {name}) for guess in chosen for x in guess.linears):
                chosen += _sliced(trial, name, counts, tp)
    cut = {name for guess in chosen for name in guess.linears}
    meeting = {*mixed.attending, *mixed.scanning}
    uncut = [n for n in {*meeting, *mixed.placed} - {*mixed.whole} if not any(inside(c, {n}) for c in cut)]
    spread = tp > 1 and sequence_parallel
    for block in alike:
        for guess in chosen:
            _adopt(plan, guess, trial.name, block)
        plan.whole |= {block + name.removeprefix(trial.name) for name in mixed.whole if cp > 1 or spread}
        for name in uncut if spread else ():
            kind = plan.local if name in meeting else plan.narrowed
            kind.add(block + name.removeprefix(trial.name))


def _sliced(trial: BlockVerifier, name: str, counts: heads.Heads | None, tp: int) -> list[data_flow.Guess]:
    try:
        guess = head_slices.guess(trial, name, counts, tp)
    except MISFITS:  # It has no gradient, say.
        return []
    return [guess] if guess and _first_exact(trial, iter([guess]), tp) else []


def _first_exact(trial: BlockVerifier, guesses: Iterator[data_flow.Guess], tp: int) -> data_flow.Guess | None:
    plan = trial.parts.tensor
    try:
        for guess in guesses:
            trial.parts.tensor = alone = copy.copy(plan)
            alone.linears, alone.regions, alone.across, alone.by_head, alone.slices = {}, {}, {}, {}, {}
            _adopt(alone, guess, trial.name, trial.name)
            try:
                alone.cuts(tp, trial.name)
            except PlanError:
                if guess.heads and tp > guess.heads.query:
                    raise
                continue
            if tensor_fault(trial, tp, False) is None and not _holds_residual(trial, guess):
                return guess
    finally:
        trial.parts.tensor = plan
    return None


def _holds_residual(trial: BlockVerifier, guess: data_flow.Guess) -> bool:
    """Whether a region adds its input to its Row's result, which sequence parallelism leaves fewer tokens."""
    if guess.region is None or guess.heads or guess.slices:
        return False
    row = next(trial.modules[name] for name, style in guess.linears.items() if isinstance(style, Row))
    (call,) = trial.watch([guess.region])[1][guess.region][:1]
    try:
        with patched([(vars(row), "forward", lambda x, inner=row.forward: inner(x)[..., KEPT, :])]):
            call.arguments.call(trial.modules[guess.region].forward, {})
    except MISFITS:
        return call.x.ndim == 3
    return False


def _adopt(plan: TensorPlan, guess: data_flow.Guess, origin: str, block: str) -> None:
    def here(name: str) -> str:
        return block + name.removeprefix(origin)

    plan.linears |= {here(name): style for name, style in guess.linears.items()}
    plan.across |= {here(name): here(layer) for name, layer in guess.across.items()}
    plan.by_head |= {here(name): style for name, style in guess.by_head.items()}
    if guess.region and guess.slices:
        plan.slices[here(guess.region)] = guess.slices.renamed(here)
    if guess.region and guess.heads:
        module = plan.model.get_submodule(here(guess.region))
        attributes = functools.partial(heads.attributes, module, guess.heads, width=guess.width)
        plan.regions[here(guess.region)] = Region(attributes=attributes, **guess.heads.keywords)
    elif guess.region:
        plan.regions[here(guess.region)] = Region()
