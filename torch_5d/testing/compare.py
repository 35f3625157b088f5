"""The check, from a model and a layout to a report."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_5d.core.errors import PlanError
from torch_5d.models.shrink_layout import MAX_RANKS
from torch_5d.models.spec import ModelSpec, registered
from torch_5d.plan import Plan
from torch_5d.tensor.loss import LossFn
from torch_5d.testing import reference, steps, subjects
from torch_5d.testing.batches import Sample
from torch_5d.testing.layouts import CheckedLayout
from torch_5d.testing.plain import core
from torch_5d.testing.ranks import RankFailure, can_fork, in_fresh_process, on_ranks
from torch_5d.testing.reference import Reference
from torch_5d.testing.report import Comparison, Mismatch, Report
from torch_5d.testing.steps import CheckSubject, StepResult

MAX_ROWS = 65
_COARSE = 0.2  # of a typical gradient
PATIENCE, PATIENCE_TO_COMPILE = 30.0, 600.0  # seconds that a rank waits for another
_WAITS = 10  # A whole run may take this many times as long.


def check(
    model: Any,
    plan: Plan | None = None,
    *,
    pp: int = 1,
    dp_replicate: int = 1,
    dp: int = -1,
    cp: int = 1,
    tp: int = 1,
    spec: ModelSpec | None = None,
    batch: Any = None,
    loss_fn: LossFn | None = None,
    adapt: Callable[[Any], nn.Module] | None = None,
) -> Report:
    """Trains a copy of `model` for two steps on local CPU ranks, and compares with one process.

    Call it from one process. It raises `Mismatch`, an `AssertionError`, if the loss, a raw gradient or the
    norm differs by more than rounding, and `PlanError` if the model, layout or batch cannot run.

    Args:
        model: A small `nn.Module`, or a transformers config of any size, which is shrunk. The copy gets
            random weights.
        pp, dp_replicate, dp, cp, tp: The mesh. `dp=-1` is 1, or as many as `plan.ep` needs.
        batch: The global batch, in place of ones that the check makes up.
        adapt: Is given each model that is built from a config, to add an adapter or freeze weights.
    """
    __tracebackhide__ = True
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}, not a Plan.")
    asked = CheckedLayout.of(
        {"pp": pp, "dp_replicate": dp_replicate, "dp": dp, "cp": cp, "tp": tp}, plan or Plan()
    )
    trial = _prepare(model, spec, loss_fn, asked, adapt or (lambda built: built))
    report = trial.run(batch) if can_fork() else in_fresh_process(functools.partial(trial.run, batch))
    if not report.passed:
        raise Mismatch(report)
    return report


def _prepare(
    model: Any,
    spec: ModelSpec | None,
    loss_fn: LossFn | None,
    asked: CheckedLayout,
    adapt: Callable[[Any], Any],
) -> "_Trial":
    is_config = isinstance(model, getattr(sys.modules.get("transformers"), "PreTrainedConfig", ()))
    if not (is_config or isinstance(model, nn.Module)):
        raise PlanError(f"The model is a {type(model).__name__}. Pass an nn.Module or a transformers config.")
    whole = adapt(subjects.build(model, "meta")) if is_config else subjects.copied(model)
    stages, layout = subjects.stages_of(whole, spec, asked), asked.shrunk()
    notes = []
    if layout.ranks < asked.ranks:
        notes.append(f"The layout is shrunk from {asked.ranks:,} ranks: {asked.replace(stage_layers=None)}.")
    elif layout != asked:
        notes.append(f"{layout.plan.microbatches} microbatches run in place of {stages.plan.microbatches}.")
    if (routing := layout.plan.routing) and routing.capacity_factor:
        layout = layout.replace(routing=dataclasses.replace(routing, capacity_factor=None))
        notes.append("capacity_factor is left out: which tokens it drops depends on the layout.")
    if layout.plan.compile:
        notes.append("Blocks are traced by torch.compile, and run without its generated kernels.")
    small, layout = subjects.shrunk(model, spec, stages, layout) if is_config else (whole, layout)
    small = subjects.copied(adapt(small)) if is_config else small
    if reference.balances(small, layout.plan):
        notes.append("The plain model has no such routing, so the reference is parallelize on one rank.")
    about = f"{type(core(small)).__name__} with {subjects.count(small):,} parameters, all random"
    about += f", shrunk from {subjects.count(whole):,}" if is_config else ""

    data_size = layout.mesh["dp"] * layout.mesh["dp_replicate"]
    usual = stages.plan.microbatches if layout.mesh["pp"] == asked.mesh["pp"] else 4 * layout.mesh["pp"]
    wanted = layout.plan.microbatches or usual or 1
    rows = min(MAX_ROWS, max(6, data_size * wanted) + 1)
    if rows < data_size * wanted:
        notes.append(f"{rows} rows fill only {-(-rows // data_size)} of the {wanted} microbatches.")
    report = Report(about, str(layout), layout.ranks, notes)
    own = torch.float32 if is_config else next(model.parameters()).dtype
    if layout.plan.param_dtype is None and own.itemsize < 4:
        layout = layout.replace(param_dtype=own)
    if layout.plan.master_dtype is not None:
        if layout.plan.master_dtype != torch.float32:
            notes.append("master_dtype is left out: it only rounds the optimizer's steps.")
        layout = layout.replace(master_dtype=None)
    return _Trial(CheckSubject(small, spec or registered(core(small)), loss_fn), layout, rows, report)


@dataclass
class _Outcome:
    comparisons: list[Comparison]
    failure: str | None = None
    hung: bool = False  # Finding the cause would then wait as long for each setting.

    @property
    def passed(self) -> bool:
        return self.failure is None and all(x.passed for x in self.comparisons)


@dataclass
class _Trial:
    subject: CheckSubject
    layout: CheckedLayout
    rows: int
    report: Report
    samples: list[Sample] = dataclasses.field(default_factory=list)

    @property
    def patience(self) -> float:
        return self.layout.plan.timeout or (PATIENCE_TO_COMPILE if self.layout.plan.compile else PATIENCE)

    def run(self, batch: Any) -> Report:
        """A plan in 16 bits runs in fp32 first, where a fault a thousand times smaller shows."""
        plan, report = self.layout.plan, self.report
        self.samples = self._alone(reference.samples, batch, self.rows)
        narrow = {n: x for n in ("reduce_dtype", "param_dtype") if (x := getattr(plan, n)) and x.itemsize < 4}
        wide = functools.reduce(CheckedLayout.without, narrow, self.layout)
        if self._passes(wide, torch.float32, [plan.seed]) and narrow:
            dtype = max(narrow.values(), key=lambda dtype: torch.finfo(dtype).eps)
            # Noise in 16 bits has a long tail. A fault shows with other weights too.
            self._passes(self.layout, dtype, [plan.seed, plan.seed + 1])
        report.notes = list(dict.fromkeys(report.notes))
        return report

    def _alone(self, work: Any, *args: Any) -> Any:
        try:
            return on_ranks(1, lambda: work(self.subject, self.layout.plan, *args), _WAITS * PATIENCE)[0]
        except RankFailure as error:
            cause = "\n".join(str(error).splitlines()[-4:])
            raise PlanError(f"The model fails in one process, before any layout:\n{cause}") from error

    def _passes(self, layout: CheckedLayout, dtype: torch.dtype, seeds: list[int]) -> bool:
        for seed in seeds:
            right = self._alone(reference.measure, self.samples, dtype, seed)
            outcome = self._outcome(layout, right)
            if outcome.passed or outcome.failure:
                break
        report = self.report
        report.comparisons += outcome.comparisons
        if right.holds_choices:
            report.notes.append(
                "In 16 bits tokens go to fixed experts, since rounding would change a router's choice."
            )
        if (coarsest := max((x.resolution for x in outcome.comparisons), default=0)) > _COARSE:
            report.notes.append(f"Rounding in {dtype} hides errors of up to {coarsest:.0%} in this model.")
        if not outcome.passed:
            report.failure = outcome.failure
            report.causes = None if outcome.hung else self._causes(layout, right)
        return outcome.passed

    def _outcome(self, layout: CheckedLayout, right: Reference) -> _Outcome:
        def work() -> list[StepResult]:
            model, timed = self.subject.drawn(right.seed), layout.replace(timeout=self.patience)
            with steps.choices_held(right.holds_choices):
                return steps.parallel_steps(model, self.samples, self.subject, timed)

        began = time.monotonic()
        try:
            ranks = on_ranks(layout.ranks, work, _WAITS * max(self.patience, PATIENCE))
        except RankFailure as error:
            return _Outcome([], str(error), hung=time.monotonic() - began > self.patience)
        self.report.notes += ranks[0][0].notes
        return _Outcome(right.compare(ranks, self.samples))

    def _causes(self, layout: CheckedLayout, right: Reference) -> list[str]:
        """Does without each setting in turn, and keeps only those without which the layout passes."""
        causes = []
        for name in layout.suspects():
            less = layout.without(name)
            try:
                if less == layout or less.ranks > MAX_RANKS:  # The experts need these ranks.
                    continue
                if self._outcome(less, right).passed:
                    causes.append(name)
                else:
                    layout = less
            except PlanError:  # Another setting depends on it.
                continue
        names = [name for name in layout.settings if name in causes]
        return [f"{name}={layout.settings[name]}".replace("torch.", "") for name in names]
