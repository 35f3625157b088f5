"""A schedule as data: what each rank does, in order.

Note [Pipeline terms]
    stage       A run of consecutive layers. A microbatch passes stages 0, 1, ... forward, then back.
    chunks      The stages that one rank holds.
    F, B        A stage's forward and backward pass on one microbatch.
    I, W        B in two parts: the gradient of the stage's input, and later those of its weights.
    pair        An F and a B (or I) that run together, so that one communicates while the other computes.
    placement   For each stage the ranks that hold it, its owner first.
    activation  What a stage keeps for one microbatch, from its F until its B or W.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs

MAX_FORWARDS = 2**18  # stages x microbatches
MAX_CSV = 2**24  # Characters.
MAX_RANKS = 256  # Some schedules take a time that grows with their square.

Placement = tuple[tuple[int, ...], ...]


class Action(NamedTuple):
    stage: int
    kind: str  # F, B, I or W
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class Pair(NamedTuple):
    forward: Action
    backward: Action

    def __str__(self) -> str:
        return f"({self.forward};{self.backward})OVERLAP_F_B"


Cell = Action | Pair


def parts(cell: Cell) -> tuple[Action, ...]:
    return cell if isinstance(cell, Pair) else (cell,)


@dataclass(frozen=True)
class Table:
    """A schedule that is complete and can finish; any other raises `PlanError` with the reason.

    Attributes:
        rows: For each rank, its actions and pairs in order.
        placement: Read from the rows if not given. A stage's owner is then where microbatch 0 passes it.
        costs: The costs that the table expects. They order its messages, and never change its results.
    """

    rows: Sequence[Sequence[Cell]]
    placement: Placement = ()
    costs: Costs = field(default_factory=Costs)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(map(tuple, self.rows)))
        self._check_complete()
        object.__setattr__(self, "placement", self._checked_placement())
        self.costs.by_kind(self.stages)
        _ = self.order

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.rows, self.placement))

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def stages(self) -> int:
        return 1 + max(action.stage for action in self.rank_of)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for action in self.rank_of)

    @cached_property
    def trains(self) -> bool:
        return any(action.kind != "F" for action in self.rank_of)

    def actions(self, rank: int) -> list[Action]:
        return [action for cell in self.rows[rank] for action in parts(cell)]

    @cached_property
    def rank_of(self) -> dict[Action, int]:
        found: dict[Action, int] = {}
        for rank in range(self.ranks):
            for action in self.actions(rank):
                if action.kind not in ("F", "B", "I", "W") or action.stage < 0 or action.microbatch < 0:
                    raise PlanError(
                        f"Rank {rank} has {action}, which is no action. Write them like 0F3 or 7W0."
                    )
                if action in found:
                    raise PlanError(f"{action} appears a second time, on rank {rank}.")
                found[action] = rank
        return found

    @cached_property
    def source(self) -> dict[Action, Action]:
        """For each action that takes tensors from another stage, the action that makes them."""
        found = {}
        for action in self.rank_of:
            stage, kind, microbatch = action
            if kind == "F" and stage > 0:
                found[action] = Action(stage - 1, "F", microbatch)
            elif kind in "BI" and stage < self.stages - 1:
                whole = Action(stage + 1, "B", microbatch)
                found[action] = whole if whole in self.rank_of else Action(stage + 1, "I", microbatch)
        return found

    @cached_property
    def order(self) -> list[tuple[int, Cell]]:
        """Every (rank, cell), each after all that it needs. A pair needs the inputs of both its parts."""
        order: list[tuple[int, Cell]] = []
        done: set[Action] = set()
        position = [0] * self.ranks
        waiting: dict[Action, list[int]] = {}
        runnable = list(range(self.ranks))
        while runnable:
            rank = runnable.pop()
            row = self.rows[rank]
            while position[rank] < len(row):
                cell = row[position[rank]]
                if missing := self._missing(cell, done):
                    waiting.setdefault(missing, []).append(rank)
                    break
                order.append((rank, cell))
                position[rank] += 1
                for action in parts(cell):
                    done.add(action)
                    runnable += waiting.pop(action, ())
        if waiting:
            stuck = sorted((rank, action) for action, ranks in waiting.items() for rank in ranks)
            reasons = [f"rank {r} waits at {self.rows[r][position[r]]} for {action}" for r, action in stuck]
            raise PlanError(f"The table cannot finish: {'; '.join(reasons[:8])}.")
        return order

    def forward_only(self) -> "Table":
        """The table for evaluation."""
        return self._forward_only

    @cached_property
    def _forward_only(self) -> "Table":
        rows = [[a for a in self.actions(rank) if a.kind == "F"] for rank in range(self.ranks)]
        # With equal costs no stage is expected to run ahead, so no rank posts receives far ahead.
        return Table(rows, self.placement)

    def to_csv(self) -> str:
        """A line a rank, in the notation of `torch.distributed.pipelining`."""
        return "".join(",".join(map(str, row)) + "\n" for row in self.rows)

    @classmethod
    def from_file(cls, path: str | Path) -> "Table":
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(MAX_CSV + 1)
        except OSError as error:
            raise PlanError(f"Cannot read the schedule {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise PlanError(f"The schedule {path} is not UTF-8. Save it as UTF-8.") from None
        if len(text) > MAX_CSV:
            raise PlanError(f"The schedule {path} is over the limit of {MAX_CSV:,} characters.")
        return cls.from_csv(text)

    @classmethod
    def from_csv(cls, text: str) -> "Table":
        """Reads upstream's notation, in any letter case, with commas, semicolons or tabs between cells.

        A title or header, empty cells and rows, messages and FSDP's actions are left out.
        """
        lines = [_CELL.findall(line.upper()) for line in text.removeprefix("\ufeff").splitlines()]
        rows = [cells for line in lines if any(cells := [cell.strip() for cell in line])]
        # A rank's row that was taken for a title would leave the table incomplete.
        first = next((index for index, cells in enumerate(rows) if any(map(_WORK.fullmatch, cells))), 0)
        return cls([list(_parse(cells, rank)) for rank, cells in enumerate(rows[first:])])

    def _missing(self, cell: Cell, done: set[Action]) -> Action | None:
        for action in parts(cell):
            stage, kind, microbatch = action
            if kind != "F" and (own := (stage, "I" if kind == "W" else "F", microbatch)) not in done:
                return Action(*own)
            if (source := self.source.get(action)) and source not in done:
                return source
        return None

    def _check_complete(self) -> None:
        if not self.rank_of:
            raise PlanError("The table has no actions.")
        check_counts(ranks=self.ranks)
        check_counts(stages=self.stages, microbatches=self.microbatches)
        for cell in (cell for row in self.rows for cell in row if isinstance(cell, Pair)):
            if cell.forward.kind != "F" or cell.backward.kind not in "BI":
                raise PlanError(f"{cell} is no pair: a pair is an F, then a B or an I.")
        where: dict[tuple[int, str, int], int] = self.rank_of  # type: ignore[assignment]
        for stage, microbatch in product(range(self.stages), range(self.microbatches)):
            f, b, i, w = (where.get((stage, kind, microbatch)) for kind in "FBIW")
            if f is not None and (b, i, w) in ((f, None, None), (None, f, f)):
                continue
            if f is None or self.trains:
                raise PlanError(_incomplete(stage, microbatch, dict(zip("FBIW", (f, b, i, w), strict=True))))

    def _checked_placement(self) -> Placement:
        used = [
            tuple(dict.fromkeys(self.rank_of[Action(stage, "F", i)] for i in range(self.microbatches)))
            for stage in range(self.stages)
        ]
        placement = tuple(map(tuple, self.placement or used))
        if len(placement) != self.stages:
            raise PlanError(f"The placement has {len(placement)} stages and the table {self.stages}.")
        for stage, (ranks, holders) in enumerate(zip(used, placement, strict=True)):
            if not set(ranks) <= set(holders):
                raise PlanError(f"Stage {stage} runs on ranks {ranks} but is placed on {holders}.")
            if len(holders) > 2:
                raise PlanError(f"Stage {stage} is on ranks {holders}. A stage has at most two copies.")
        if empty := set(range(self.ranks)).difference(*placement):
            raise PlanError(f"Rank {min(empty)} holds no stage. Give every row an action.")
        return placement


def check_counts(**counts: int) -> None:
    """Refuses counts that are not positive, or whose product is more forward passes than a table may have."""
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise PlanError(f"{name}={count!r} must be a whole number of at least 1.")
    if math.prod(counts.values()) > MAX_FORWARDS:
        raise PlanError(
            f"{' x '.join(counts)} = {' x '.join(map(str, counts.values()))} is over the limit of "
            f"{MAX_FORWARDS}. Use fewer."
        )
    if counts.get("ranks", 0) > MAX_RANKS:
        raise PlanError(f"{counts['ranks']} pipeline ranks are over the limit of {MAX_RANKS}. Use fewer.")


def _incomplete(stage: int, microbatch: int, ranks: dict[str, int | None]) -> str:
    name = {kind: Action(stage, kind, microbatch) for kind in ranks}
    present = "".join(kind for kind, rank in ranks.items() if rank is not None)
    if "F" not in present:
        return f"The table lacks {name['F']}."
    if present in ("FB", "FIW"):
        places = ", ".join(f"{name[kind]} on rank {ranks[kind]}" for kind in present)
        return f"The table has {places}. A backward pass runs where its forward pass ran."
    has = " and ".join(str(name[kind]) for kind in present)
    return (
        f"The table has {has}. After {name['F']} it needs either {name['B']}, or {name['I']} and {name['W']}."
    )


_ACTION = r"(\d{1,9})([FBIW])(\d{1,9})"
_WORK = re.compile(rf"{_ACTION}|\({_ACTION}; ?{_ACTION}\)OVERLAP_F_B")
_CELL = re.compile(r'(?:\([^()]{0,64}\)|[^,;\t"])+')  # A pair has a semicolon of its own.
_IMPLIED = re.compile(r"(\d+(UNSHARD|RESHARD|REDUCE_GRAD|(SEND|RECV)_[FB])\d*)?")


def _parse(line: list[str], rank: int) -> Iterable[Cell]:
    for text in line:
        if _WORK.fullmatch(text):
            actions = [Action(int(s), kind, int(i)) for s, kind, i in re.findall(_ACTION, text)]
            yield Pair(*actions) if len(actions) == 2 else actions[0]
        elif not _IMPLIED.fullmatch(text):
            raise PlanError(
                f"Rank {rank} has {text[:40]!r}, which is no action. "
                "Write them like 0F3, 2B1, 7I0, 7W0 or (0F7;7B3)OVERLAP_F_B."
            )
