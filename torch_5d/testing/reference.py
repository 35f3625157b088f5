"""What one process computes, how far rounding alone moves that, and the comparison with it.

The noise is measured: the reference is run again in the precision under test, with its weights moved by
about a rounding, so that each run rounds differently.
"""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import DIMENSIONS
from torch_5d.expert.routing import Router
from torch_5d.models.auxiliary import AuxiliaryLoss
from torch_5d.plan import Plan
from torch_5d.testing import plain, steps
from torch_5d.testing.batches import Draws, Sample
from torch_5d.testing.layouts import CheckedLayout
from torch_5d.testing.report import Comparison, Difference
from torch_5d.testing.steps import CheckSubject, StepResult

MARGIN = 3  # An error of this many times the largest noise is a fault.
OWN, WHOLE = 1e-4, 1e-6  # The invariant always allows this much of a gradient's norm, and of the whole norm.
_DRAWS = 4
# Of `parallelize` on one rank, these are failures and no refusals. The layout meets and reports them.
_CRASHES = (RuntimeError, LookupError, TypeError, AssertionError)
_BLIND = 0.05  # With more noise than this in fp32, passing would mean nothing.


def _alone(**plan: Any) -> CheckedLayout:
    return CheckedLayout(dict.fromkeys(DIMENSIONS, 1), Plan(repack=False, **plan))


def samples(subject: CheckSubject, plan: Plan, batch: Any, rows: int) -> list[Sample]:
    """The batches of the two steps. Refuses a model or a batch that cannot run even on one rank."""
    warnings.simplefilter("ignore")
    model = subject.drawn(plan.seed)
    errors, parallel = [], None
    with contextlib.suppress(*_CRASHES):
        parallel = steps.laid_out(subject.drawn(plan.seed), _alone(routing=plan.routing), subject.spec)

    def takes(batch: Any) -> bool:
        try:
            with contextlib.suppress(*_CRASHES):
                if parallel is not None:
                    parallel.evaluate(batch, loss_fn=subject.loss_fn)
            with torch.no_grad():
                plain.loss(model, batch, subject.loss_fn)
        except Exception as error:  # A plain model refuses a long row in its own way.
            errors.append(error)
            return False
        return True

    plain.use_plainest_kernels(model)
    given = [Sample("the given batch", batch)] * 2
    found = Draws(model, subject.spec, rows, plan.seed).steps(takes) if batch is None else given
    if not all(takes(sample.batch) for sample in found):
        raise PlanError(str(errors[-1])) if isinstance(errors[-1], ValueError) else errors[-1]
    if subject.loss_fn is None and not _asks_for_balance(model):
        plain.check_own_loss(model, found[0].batch)
    return found


@dataclass
class Reference:
    seed: int  # of its weights
    dtype: torch.dtype
    steps: list[StepResult]  # in fp32
    noises: list[list[StepResult]]  # the same steps, rounded in other ways
    holds_choices: bool

    @property
    def noise(self) -> float:
        """Of the whole gradient, relative to it."""
        pairs = [pair for run in self.noises for pair in zip(run, self.steps, strict=True)]
        worst = [math.hypot(*_errors(a, b).values()) / (b.norm or math.nan) for a, b in pairs]
        return max(worst) if all(map(math.isfinite, worst)) else math.inf

    def compare(self, ranks: Sequence[Sequence[StepResult]], samples: Sequence[Sample]) -> list[Comparison]:
        """Up to the first step that differs, from which the later ones would."""
        found = []
        for index, sample in enumerate(samples):
            found.append(self._compare(index, [run[index] for run in ranks], sample.about))
            if not found[-1].passed:
                break
        return found

    def _compare(self, index: int, ranks: Sequence[StepResult], about: str) -> Comparison:
        right, noisy = self.steps[index], [run[index] for run in self.noises]
        # A few runs can all fall close on a single number, so 16 bits also get a rounding's worth.
        eps = torch.finfo(self.dtype).eps
        own, whole = max(OWN, eps), max(WHOLE, eps / 8)

        def number(name: str, share: float) -> Difference:
            size = getattr(right, name)
            errors = [abs(getattr(step, name) - size) for step in ranks]
            error = math.nan if any(map(math.isnan, errors)) else max(errors)
            noise = max(abs(getattr(step, name) - size) for step in noisy)
            return Difference(name, size, error, noise, max(MARGIN * noise, share * abs(size)))

        errors, noises, gradients = _errors(ranks[0], right), [_errors(x, right) for x in noisy], []
        for name, error in reversed(errors.items()):
            size, noise = _size(right, name), max(each.get(name, 0.0) for each in noises)
            allowed = max(MARGIN * noise, own * size + whole * right.norm)
            gradients.append(Difference(name, size, error, noise, allowed))
        first: dict[Any, bytes] = {}
        unequal = [
            key[0] for x in ranks for key, bits in x.digests.items() if first.setdefault(key, bits) != bits
        ]
        loss, norm = number("loss", max(OWN / 10, eps)), number("norm", max(OWN, 2 * eps))
        dtype = str(self.dtype).removeprefix("torch.")
        return Comparison(dtype, index + 1, about, loss, norm, gradients, list(dict.fromkeys(unequal[::-1])))


def _size(step: StepResult, name: str) -> float:
    return float(step.gradients[name].double().norm()) if name in step.gradients else 0.0


def _errors(step: StepResult, right: StepResult) -> dict[str, float]:
    """A missing gradient is one of zeros. An extra or misshapen one is infinitely wrong."""
    errors = dict.fromkeys([*right.gradients, *step.gradients], math.inf)
    for name, expected in right.gradients.items():
        if (found := step.gradients.get(name, torch.zeros_like(expected))).shape == expected.shape:
            errors[name] = float((found.double() - expected.double()).norm())
    return errors


def balances(model: nn.Module, plan: Plan) -> bool:
    """Whether it has routing or a loss that only `parallelize` adds. One rank is then the reference."""
    if any(isinstance(module, AuxiliaryLoss) for module in model.modules()):
        return True
    routings = [module.routing for module in model.modules() if isinstance(module, Router)]
    return bool(
        plan.routing or _asks_for_balance(model) or any(x.balance_loss or x.bias_rate for x in routings)
    )


def _asks_for_balance(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "output_router_logits", False))


def _measure(
    subject: CheckSubject, plan: Plan, samples: Sequence[Sample], dtype: torch.dtype, seed: int
) -> Reference:
    narrow = dtype.itemsize < 4

    def run(dtype: torch.dtype, draw: int = 0, sign: int = 0) -> list[StepResult]:
        model, generator = subject.drawn(seed), torch.Generator().manual_seed(draw)
        size = sign * torch.finfo(dtype).eps * (0.25 if narrow else 8)
        for x in model.parameters():
            x.data *= 1 + size * (2 * torch.rand(x.shape, generator=generator) - 1)
        if balances(model, plan):
            return steps.parallel_steps(
                model, samples, subject, _alone(routing=plan.routing, param_dtype=dtype)
            )
        return steps.plain_steps(model, samples, subject.loss_fn, dtype)

    with steps.choices_held(narrow) as calls:
        # Moved both ways, one of each pair crosses any edge that the weights lie on.
        noises = [run(dtype, draw, sign) for draw in range(3 if narrow else 2) for sign in (1, -1)]
        return Reference(seed, dtype, run(torch.float32), noises, bool(calls))


def measure(
    subject: CheckSubject, plan: Plan, samples: Sequence[Sample], dtype: torch.dtype, seed: int
) -> Reference:
    """In fp32 weights are drawn again while they lie on an edge: a tie between experts, or a ReLU at 0."""
    warnings.simplefilter("ignore")
    tried = []
    for draw in range(_DRAWS if dtype.itemsize > 2 else 1):
        tried.append(_measure(subject, plan, samples, dtype, seed + draw))
        if MARGIN * tried[-1].noise <= OWN:
            break
    best = min(tried, key=lambda reference: reference.noise)
    if math.isinf(best.noise):
        raise PlanError(
            f"In one process and {dtype}, the gradients are all zero or not finite: nothing to compare."
        )
    if dtype.itemsize > 2 and best.noise > _BLIND:
        raise PlanError(
            f"In one process the gradients move by {best.noise:.0%} from run to run, which would hide a "
            "fault. Turn off what is random in eval mode, or use fewer blocks."
        )
    return best
