"""`plan`, and what it returns."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_5d.config.hardware import Hardware
from torch_5d.core.errors import PlanError
from torch_5d.planner import request, subject
from torch_5d.planner.cost.estimate import Estimate
from torch_5d.planner.layout import Workload
from torch_5d.planner.report import files, page, recipe, text
from torch_5d.planner.search.best_first import Search, enough_gpus
from torch_5d.planner.search.longest import SHORTEST, longest_row
from torch_5d.planner.search.pins import Pins, require
from torch_5d.planner.subject import PlanSubject

MAX_TOP = 100
MAX_TOKENS = 1e18


@dataclass(frozen=True)
class Report:
    """`print` it for the table and the explanation."""

    layouts: list[Estimate]  # best first
    closest: Estimate | None  # if nothing fits, the layout that needs the least memory
    gpus_needed: int | None  # if nothing fits, a count on which something would
    warnings: list[str]
    max_seq_len: int | None  # if it was asked for, and any row fits
    _subject: PlanSubject = field(repr=False)
    _work: Workload = field(repr=False)
    _pins: Pins = field(repr=False)
    _tokens: float | None = field(repr=False)

    @property
    def explanation(self) -> list[str]:
        if self.closest:
            return text.shortfall(self._work, self.closest, self.gpus_needed, self._pins.complete)
        longest = [f"Longest: {self.max_seq_len or 0:,} tokens a row."] * bool(self.max_seq_len)
        return longest + text.explanation(self._work, self.layouts, self._tokens)

    def __str__(self) -> str:
        table = [text.table(self.layouts, self._tokens)] if self.layouts else []
        return "\n\n".join([text.heading(self._work), *table, "\n".join(self.explanation)])

    def as_dict(self) -> dict[str, Any]:
        """The command's JSON."""
        work, tokens = self._work, self._tokens
        return {
            "layouts": [x.as_dict() | ({"days": x.days(tokens)} if tokens else {}) for x in self.layouts],
            "closest": self.closest and self.closest.as_dict(),
            "gpus_needed": self.gpus_needed,
            "max_seq_len": self.max_seq_len,
            "explanation": self.explanation,
            "warnings": self.warnings,
            "parameters": work.shape.parameters,
            "trained_parameters": work.shape.trained_parameters,
            "documents": work.documents and work.documents.as_dict(),
            "gpu": work.hardware.name,
            "usable_gib": work.hardware.usable_gib,
            **{key: getattr(work, key) for key in ("gpus", "seq_len", "global_batch")},
        }

    def write_recipe(self, path: str | os.PathLike[str]) -> None:
        """The best layout, as a recipe for `torch-5d train`."""
        if not self.layouts:
            raise PlanError("No layout fits, so there is no recipe to write.")
        recipe.write(path, self._subject, self._work, self.layouts[0])

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file. It searches other counts of nodes too, which takes seconds."""
        files.require_folder(path)
        shown = self.layouts or [x for x in [self.closest] if x]
        files.save(
            path, page.render(self._work, self._pins, shown, self.explanation, self.warnings, self._tokens)
        )


def plan(
    model: Any,
    *,
    gpus: int | None = None,
    gpu: str | os.PathLike[str] | Hardware | None = None,
    seq_len: int | None = None,
    global_batch: int | None = None,
    tokens: float | None = None,
    top: int = 10,
    search: bool = False,
    max_seq_len: bool = False,
    document_lengths: Sequence[int] | None = None,
    overrides: Mapping[str, str] | None = None,
    param_dtype: Any = None,
    context: str | None = None,
    **pins: int | str | None,
) -> Report:
    """Ranks the layouts of a model that fit, fastest first. Bad input raises `PlanError`.

    Args:
        model: A hub name, a folder, a config.json, a recipe, a transformers config, or a config's values.
        gpu: A preset's name, a hardware file, or a `Hardware`.
        global_batch: Sequences in a step.
        tokens: A budget, for which days are reported.
        search: For a recipe, searches in place of pinning its own layout.
        max_seq_len: Plans for the longest row that fits. A model's batch is then 1 row by default.
        document_lengths: A sample, from which rows are packed. By default, those of a recipe's files.
        overrides: For a recipe, values by `section.key`, as the command line has them.
        pins: Any of `pp`, `dp`, `cp`, `tp`, `ep`, `zero`, `schedule`, `chunks`, `micro_batch` and
            `recompute`, and `offload_activations` and `offload_weights`.
            With the first ten, the layout is reported even if it does not fit. `dp_replicate`
            and `expert_tp` are 1 unless given.
    """
    require("top", top, 1, MAX_TOP)
    if tokens is not None and not (isinstance(tokens, int | float) and 1 <= tokens <= MAX_TOKENS):
        raise PlanError(f"tokens={tokens!r:.60} is out of range. Use a number from 1 to {MAX_TOKENS:g}.")
    if unknown := [key for key in pins if key not in vars(Pins())]:
        raise TypeError(f"plan() got an unexpected keyword argument {unknown[0]!r}")
    found = subject.read(model, {key: str(value) for key, value in (overrides or {}).items()})
    found = dataclasses.replace(found, gpu=os.fspath(gpu) if isinstance(gpu, str | os.PathLike) else "")
    sizes = {"gpus": gpus, "gpu": gpu, "seq_len": seq_len, "global_batch": global_batch}
    given, longest = sizes | pins | {"param_dtype": param_dtype, "context": context}, None
    if max_seq_len:
        if seq_len is not None:
            raise PlanError("--max-seq-len finds the length of a row. Leave --seq-len out.")
        given["global_batch"] = (
            global_batch if global_batch is not None or found.recipe else pins.get("dp") or 1
        )
        longest = longest_row(lambda length: request.resolve(found, given | {"seq_len": length}, search))
        given["seq_len"] = longest or SHORTEST
    work, pinned = request.resolve(found, given, search)
    work, unread = request.with_documents(work, found, document_lengths)
    searcher, closest, needed = Search(work, pinned), None, None
    layouts = [] if pinned.complete else searcher.best(top)
    if not layouts:
        leanest = searcher.estimator.estimate(searcher.leanest())
        layouts = [leanest] if leanest.fits or pinned.complete else []
        if not leanest.fits:
            closest, needed = leanest, enough_gpus(work, pinned)
    warnings = [*found.warnings, *unread, *_doubts(work), *(layouts[0].warnings if layouts else ())]
    return Report(layouts, closest, needed, warnings, longest, found, work, pinned, tokens)


def _doubts(work: Workload) -> Iterator[str]:
    hardware, shape = work.hardware, work.shape
    if work.param_dtype != hardware.dtype and {work.param_dtype, hardware.dtype} != {"float16", "bfloat16"}:
        yield (
            f"The rates of {hardware.name} are for {hardware.dtype}, and the model computes in "
            f"{work.param_dtype}. Memory and traffic hold, but not the times."
        )
    if 0 < shape.positions < work.seq_len:
        yield f"The model has learned {shape.positions} positions, too few for a sequence of {work.seq_len}."
    if work.stores_scores:
        yield "Attention with dropout or a soft cap cannot use a fused kernel, and is slower than predicted."
    elif shape.capped_scores:
        yield "Attention with a soft cap runs on FlexAttention, and is slower than predicted."
