"""What a check found, as data and in words."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

_SHOWN = 6


@dataclass(frozen=True)
class Difference:
    """Of one number or tensor from the reference's. All are absolute, and of a tensor they are norms."""

    name: str
    size: float  # the reference's own
    error: float
    noise: float  # the most that rounding moved the reference
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def used(self) -> float:
        """The share of what is allowed."""
        return self.error / (self.allowed or 1e-30) if math.isfinite(self.error) else math.inf

    def row(self, label: str) -> str:
        size = self.size or 1.0
        figures = "".join(f"{x / size:>9.1e}" for x in (self.error, self.noise, self.allowed))
        return f"  {'ok' if self.passed else 'DIFFERS':<7}{figures}  {label}"


@dataclass(frozen=True)
class Comparison:
    """Of one step in one precision."""

    dtype: str
    step: int
    batch: str
    loss: Difference
    norm: Difference
    gradients: list[Difference]  # from the loss backwards
    unequal_copies: list[str]  # parameters whose gradient is not bit-identical on the ranks that copy it

    @property
    def parameters(self) -> list[str]:
        """Those that differ."""
        return [x.name for x in self.gradients if not x.passed] or self.unequal_copies

    @property
    def passed(self) -> bool:
        return self.loss.passed and self.norm.passed and not self.parameters

    def lines(self) -> list[str]:
        lines = [f"{self.dtype}, step {self.step}: {self.batch}"]
        lines += [x.row(f"{x.name}, {x.size:.6g}") for x in (self.loss, self.norm)]
        wrong = [x for x in self.gradients if not x.passed]
        lines += [x.row(x.name) for x in wrong[:_SHOWN]]
        if len(wrong) > _SHOWN:
            lines.append(f"  and {len(wrong) - _SHOWN} more of the {len(self.gradients)} gradients")
        if not wrong:
            worst = max(self.gradients, key=lambda x: x.used)
            lines.append(worst.row(f"the worst of {len(self.gradients)} gradients, {worst.name}"))
        return lines + [f"  DIFFERS between its copies: {name}" for name in self.unequal_copies[:_SHOWN]]

    @property
    def resolution(self) -> float:
        """The relative error that a typical gradient may have."""
        return statistics.median([x.allowed / x.size for x in self.gradients if x.size] or [math.inf])


@dataclass
class Report:
    """The result of a check. `str` gives it in words, and `as_dict` as JSON values.

    Attributes:
        layout, ranks: What ran.
        notes: Where that differs from what was asked for, and the warnings of `parallelize`.
        failure: Why the ranks did not finish, if they did not.
        causes: The dimensions and plan fields that a mismatch needs. It passes without any one of them.
    """

    model: str
    layout: str
    ranks: int
    notes: list[str] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    failure: str | None = None
    causes: list[str] | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None and all(x.passed for x in self.comparisons)

    @property
    def parameter(self) -> str | None:
        """The first that differs, counting from the loss: a fault spreads to all that lie before it."""
        return next((name for x in self.comparisons for name in x.parameters), None)

    def as_dict(self) -> dict[str, Any]:
        found = {"passed": self.passed, "verdict": self._verdict(), "parameter": self.parameter}
        return found | dataclasses.asdict(self, dict_factory=_finite)

    def _verdict(self) -> str:
        if self.passed:
            return "PASSED: the layout computes what one process computes."
        if self.failure:
            what = "the ranks did not finish."
        elif self.parameter:
            what = f"the first parameter that differs is {self.parameter}."
        else:
            first = next(x for x in self.comparisons if not x.passed)
            what = f"the {(first.norm if first.loss.passed else first.loss).name} differs."
        if self.causes is None:
            return f"FAILED: {what}"
        if not self.causes:
            return f"FAILED: {what} No dimension is the cause: it also fails on one rank."
        return f"FAILED: {what} The cause is {' with '.join(self.causes)}."

    def __str__(self) -> str:
        lines = [self.model, f"{self.layout}, on {self.ranks} CPU rank{'s' * (self.ranks > 1)}"]
        lines += [f"note: {note}" for note in self.notes]
        if self.comparisons:
            lines += ["", f"{'error':>18}{'noise':>9}{'allowed':>9}  (relative to one process)"]
        lines += [line for x in self.comparisons for line in x.lines()]
        return "\n".join([*lines, *(["", self.failure] if self.failure else []), "", self._verdict()])


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in items}


class Mismatch(AssertionError):
    """The layout does not compute what one process computes. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
