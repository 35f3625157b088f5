"""What each action of a table costs."""

from dataclasses import dataclass

from torch_5d.core.errors import PlanError

LARGEST = 1e30  # sums of these stay finite

PerStage = float | tuple[float, ...]


@dataclass(frozen=True)
class Costs:
    """Times in any one unit. F, I and W are one number for all stages, or one for each.

    Attributes:
        forward: F, a stage's forward pass on one microbatch.
        input: I, the part of its backward pass that the stage before waits for.
        weight: W, the rest. A whole backward pass B costs I + W.
        hop: From the end of an action until another rank can use its result.
        overhead: What a rank itself spends on each message that it sends.
    """

    forward: PerStage = 1.0
    input: PerStage = 1.0
    weight: PerStage = 1.0
    hop: float = 0.0
    overhead: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            several = not isinstance(value, int | float)
            values = tuple(map(float, value)) if several else (float(value),)
            if not all(0 <= x <= LARGEST for x in values):
                raise PlanError(f"The cost {name}={value} must be between 0 and {LARGEST:g}.")
            object.__setattr__(self, name, values if several else values[0])

    def by_kind(self, stages: int) -> dict[str, tuple[float, ...]]:
        """The cost of F, I, W and B on each stage."""
        f, i, w = (
            x if isinstance(x, tuple) else (x,) * stages for x in (self.forward, self.input, self.weight)
        )
        if not len(f) == len(i) == len(w) == stages:
            raise PlanError(
                f"The costs of F, I and W are for {len(f)}, {len(i)} and {len(w)} stages, "
                f"but the schedule has {stages}. Give one number, or one a stage."
            )
        return {"F": f, "I": i, "W": w, "B": tuple(a + b for a, b in zip(i, w, strict=True))}

    def scaled(self, factor: float) -> "Costs":
        """The costs of stages `factor` times as large, over the same links."""
        f, i, w = (
            tuple(factor * each for each in x) if isinstance(x, tuple) else factor * x
            for x in (self.forward, self.input, self.weight)
        )
        return Costs(f, i, w, self.hop, self.overhead)
