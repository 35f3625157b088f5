"""DualPipe and DualPipeV, as in the DeepSeek-V3 report. See Note [Pipeline terms].

With P stages both idle (P/2-1)(F&B + B - 3W) a step and hold P+1 activations. DualPipe feeds P ranks from
both ends. Its two halves mirror each other, and DualPipeV is one half, with the stages placed in a V.
"""

from collections import deque
from collections.abc import Iterator

from torch_5d.pipeline.table import Action, Cell, Pair

NEAR, FAR = 0, 1  # a rank's stage in the first half of the model, and its stage in the second


def dualpipe_v(rank: int, p: int, m: int) -> list[Cell]:
    stages = (rank, 2 * p - 1 - rank)
    return _row(rank, p, stages, (range(m), range(m)))


def dualpipe(rank: int, p: int, m: int) -> list[Cell]:
    """Even microbatches enter at rank 0, and odd ones at rank p-1."""
    depth = min(rank, p - 1 - rank)
    down, up = range(0, m, 2), range(1, m, 2)
    return _row(
        depth, p // 2, (depth, p - 1 - depth), (down, up) if depth == rank else (up, down), (m + 1) // 2
    )


def _phases(depth: int, half: int, n: int) -> Iterator[tuple[tuple[str, int], ...]]:
    """The cells of a rank `depth` from the end of the pipeline, for n >= 2 * half microbatches each way."""
    inner = half - 1 - depth
    yield from [(("F", NEAR),)] * (2 * inner)
    yield from [(("F", NEAR),), (("F", FAR),)] * (depth + 1)
    yield from [(("I", FAR),), (("W", 0),), (("F", FAR),)] * inner
    for turn in range(n - 2 * half + depth + 1):
        if turn == 0 and inner == 0:  # Its neighbour waits for this F, and the B's input comes later.
            yield from [(("F", NEAR),), (("B", FAR),)]
        else:
            yield ("F", NEAR), ("B", FAR)
        yield ("F", FAR), ("B", NEAR)
    yield from [(("B", FAR),), (("F", FAR), ("B", NEAR))] * inner
    for turn in range(2 * (depth + 1)):
        yield (("B" if turn <= depth else "I", NEAR if turn % 2 else FAR),)
    yield from [(("W", 0),), (("I", NEAR),)] * inner
    yield from [(("W", 0),)] * (depth + 1)


def _row(
    depth: int, half: int, stages: tuple[int, int], streams: tuple[range, range], n: int = 0
) -> list[Cell]:
    """Numbers the phases' actions. With too few microbatches, those that do not exist are left out."""
    n = max(n, len(streams[NEAR]), 2 * half)
    counts = dict.fromkeys([(forward, side) for forward in (True, False) for side in (NEAR, FAR)], 0)
    deferred: deque[Action] = deque()

    def number(kind: str, side: int) -> Action:
        if kind == "W":
            return deferred.popleft()._replace(kind="W")
        index = counts[kind == "F", side]
        counts[kind == "F", side] += 1
        action = Action(stages[side], kind, streams[side][index] if index < len(streams[side]) else -1)
        if kind == "I":
            deferred.append(action)
        return action

    row: list[Cell] = []
    for steps in _phases(depth, half, n):
        actions = [action for action in (number(*step) for step in steps) if action.microbatch >= 0]
        row += [Pair(*actions)] if len(actions) == 2 else actions
    return row
