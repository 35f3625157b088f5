"""Finds which linear layers of a block can be cut together, by following its data.

A Row is a layer whose result goes straight to the block's, and whose input comes only from other layers.
Those are its Columns. Each way to cut such a group is only a guess until a trial has passed it.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.names import inside
from torch_5d.core.patch import Change, patched
from torch_5d.models.hf.heads import Heads, stated_heads
from torch_5d.models.hf.shared_states import is_shared
from torch_5d.models.trace.forward_trace import LENGTH, ROWS
from torch_5d.models.trace.stubs import close
from torch_5d.models.verify.block import BlockVerifier, first_tensor, token_by_token
from torch_5d.tensor import Column, Row
from torch_5d.tensor.sliced import Slices

_ONE_EXPERT = re.compile(r"experts\.(expert_)?\d+\.")  # which gets other tokens on each rank


@dataclass
class Guess:
    """One way to cut a group. Names are a block's own."""

    linears: dict[str, Column | Row]
    region: str | None
    heads: Heads | None = None
    width: int | None = None  # of all heads, if the region's attributes that equal it are to be cut too
    across: dict[str, str] = field(default_factory=dict)
    by_head: dict[str, Column] = field(default_factory=dict)
    slices: Slices | None = None


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


class DataFlow:
    """For each linear layer, each module with weights and attention, the layers that its input comes from."""

    def __init__(self, trial: BlockVerifier) -> None:
        self.trial = trial
        self.origins: dict[Tensor, str] = {}
        self.sources: dict[str, set[str]] = {}
        self.inputs: dict[str, torch.Size] = {}
        self.widths: dict[str, int] = {}  # of the results of layers that are linear and take every token once
        self.attentions: list[tuple[Heads, list[set[str]]]] = []
        changes = [self._spy(name, module) for name, module in trial.modules.items() if self._matters(module)]
        with patched(changes), torch.enable_grad():
            results = trial.run(
                trial.carrying(lambda x: x if is_shared(x) else self._from(x, "")), self._attention
            )
        self.outer = set().union(*map(self._trace, results))

    def _matters(self, module: nn.Module) -> bool:
        experts = module in self.trial.parts.experts.values()
        return experts or (any(True for _ in module.parameters()) and not any(module.children()))

    def _from(self, x: Tensor, origin: str) -> Tensor:
        leaf = x.detach().requires_grad_(x.is_floating_point())
        self.origins[leaf] = origin
        return leaf.clone()

    def _trace(self, x: Tensor) -> set[str]:
        seen, left = set(), [x.grad_fn]
        while left:
            if (node := left.pop()) is not None and node not in seen:
                seen.add(node)
                left += [earlier for earlier, _ in node.next_functions]
        return {self.origins.get(node.variable, "") for node in seen if hasattr(node, "variable")}

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        self.attentions.append((Heads(q.size(1), k.size(1)), [self._trace(x) for x in (q, k, v)]))
        return token_by_token(q, k, v)

    def _spy(self, name: str, module: Any) -> Change:
        def forward(*args: Any, inner: Any = module.forward, **kwargs: Any) -> Any:
            x, again = first_tensor(args, kwargs), name in self.sources
            if x is not None:
                self.sources[name], self.inputs[name] = self._trace(x), x.shape
            y = inner(*args, **kwargs)
            if module in self.trial.parts.experts.values():
                return self._from(y, "")
            if not (isinstance(y, Tensor) and (isinstance(module, nn.Linear) or _is_transposed(module))):
                return y
            self.widths.pop(name, None)
            weight = module.weight.T if _is_transposed(module) else module.weight
            every_token = not again and x.shape[:-1].numel() == ROWS * LENGTH and not _ONE_EXPERT.search(name)
            if every_token and weight.size(1) == x.size(-1) and close(y, F.linear(x, weight, module.bias)):
                self.widths[name] = y.size(-1)
            return self._from(y, name)

        return vars(module), "forward", forward

    def groups(self) -> Iterator[tuple[str, list[str]]]:
        for row in self.widths:
            sources = self.sources[row]
            if row in self.outer and sources and sources <= self.widths.keys():
                # A low-rank projection may feed attention, and also the layer that expands it.
                inner = set().union(*(self.sources[name] for name in sources))
                yield row, [name for name in self.widths if name in sources - inner]


def _region(trial: BlockVerifier, columns: list[str]) -> str | None:
    """The module around the Columns, unless that also holds the residual or the experts."""
    name = columns[0].rpartition(".")[0]
    while not all(inside(column, {name}) for column in columns):
        name = name.rpartition(".")[0]
    return None if name == trial.name or any(inside(e, {name}) for e in trial.parts.experts) else name


def _letters(flow: DataFlow, column: str, row: str, heads: Heads, feeds: list[set[str]] | None) -> list[str]:
    """What the parts of a Column may be. "q" also describes projections that are fused head by head."""
    if feeds is None:
        ratio = flow.widths[column] / flow.inputs[row][-1]
        return ["qkv", "q", "k"] if ratio > 1 else ["k"] if ratio == heads.kv / heads.query < 1 else ["q"]
    letters = "".join(letter for letter, sources in zip("qkv", feeds, strict=True) if column in sources)
    return {"qkv": ["qkv", "q", "k"], "kv": ["k", "kv"], "k": ["k"], "v": ["k"]}.get(letters, ["q"])


def _across(flow: DataFlow, row: str, columns: list[str]) -> dict[str, str]:
    """Norms over all that a Column gives or the Row takes."""
    found = {}
    for name, sources in flow.sources.items():
        if sources and sources <= set(columns) and name not in flow.widths:
            layer = next(iter(sources)) if len(sources) == 1 else row
            if flow.inputs[name][-1] == (flow.inputs[row][-1] if layer == row else flow.widths[layer]):
                found[name] = layer
    return found


def _by_head(flow: DataFlow, region: str, heads: Heads) -> dict[str, Column]:
    """Such as sinks, or a norm with weights of its own for each head."""
    found = {}
    for name, weight in flow.trial.modules[region].named_parameters(prefix=region):
        owner = name.rpartition(".")[0]
        own = owner == region or (weight.ndim == 2 and not isinstance(flow.trial.modules[owner], nn.Linear))
        if own and weight.ndim and len(weight) in heads and owner not in flow.widths:
            found[name] = Column("q" if len(weight) == heads.query else "k", **heads.keywords)
    return found


def guesses(flow: DataFlow, row: str, columns: list[str], mixes: bool) -> Iterator[Guess]:
    """The likeliest first. `mixes` says that the group is in a module that looks across tokens."""
    modules, region = flow.trial.modules, _region(flow.trial, columns)
    turned = {name: _is_transposed(modules[name]) for name in (row, *columns)}
    heads, feeds = next((x for x in flow.attentions if x[1][0] & set(columns)), (None, None))
    acrosses = [{}, across] if (across := _across(flow, row, columns)) else [{}]
    if heads is None and mixes and region is not None:
        heads = stated_heads(modules[region], getattr(flow.trial.parts.core, "config", None))
    if heads is None or region is None:
        counts = {name: max(1, flow.widths[name] // flow.inputs[row][-1]) for name in columns}
        cut = {name: Column(count, transposed=turned[name]) for name, count in counts.items()}
        for across in acrosses if not (mixes or heads) else ():
            yield Guess({**cut, row: Row(transposed=turned[row])}, region, across=across)
        return
    by_head = _by_head(flow, region, heads)
    for choice in itertools.islice(
        itertools.product(*(_letters(flow, c, row, heads, feeds) for c in columns)), 4
    ):
        cut = {
            c: Column(x, transposed=turned[c], **heads.keywords) for c, x in zip(columns, choice, strict=True)
        }
        linears: dict[str, Column | Row] = {**cut, row: Row(transposed=turned[row], **heads.keywords)}
        for across, width in itertools.product(acrosses, (None, flow.inputs[row][-1])):
            yield Guess(linears, region, heads, width, across, by_head)
