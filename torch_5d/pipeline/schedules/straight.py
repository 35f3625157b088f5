"""Schedules whose stages go round the ranks in order: stage s is on rank s % p.

Each function returns one rank's row, for p ranks and m microbatches. See Note [Pipeline terms].
"""

from collections.abc import Sequence
from itertools import pairwise

from torch_5d.pipeline.table import Action, Placement


def looped(ranks: int, chunks: int) -> Placement:
    """Ranks 0 1 2 0 1 2 ..."""
    return tuple((rank,) for _ in range(chunks) for rank in range(ranks))


def gpipe(rank: int, p: int, m: int) -> list[Action]:
    """Idles (p-1)(F+B) a step, and holds m activations."""
    return _alternate(_all(rank, "F", m), _all(rank, "B", m), ahead=m)


def one_f_one_b(rank: int, p: int, m: int) -> list[Action]:
    """Idles (p-1)(F+B) a step, and holds at most p - rank activations."""
    return _alternate(_all(rank, "F", m), _all(rank, "B", m), ahead=p - rank)


def zb_h1(rank: int, p: int, m: int) -> list[Action]:
    """Idles (p-1)(F+I-W) a step, and holds at most p activations."""
    return _alternate(_all(rank, "F", m), _all(rank, "I", m), ahead=p - rank, lag=rank)


def zb_h2(rank: int, p: int, m: int) -> list[Action]:
    """Idles (p-1)(F+I-2W) in steady state, and holds at most 2p-1 activations."""
    return _alternate(_all(rank, "F", m), _all(rank, "I", m), ahead=2 * (p - rank) - 1, lag=2 * rank)


def interleaved(rank: int, p: int, m: int, v: int, depth: int, split: bool = False) -> list[Action]:
    """Idles (p-1)(F+B)/v a step, with F and B for all v chunks of a rank.

    Microbatches go in rounds of at least `depth` through one chunk after another: p is depth-first, and m
    breadth-first. With `split`, each W waits as in ZB-H1.
    """
    rounds = max(m // depth, 1)
    edges = [-(-m * k // rounds) for k in range(rounds + 1)]
    order = [(chunk, i) for a, b in pairwise(edges) for chunk in range(v) for i in range(a, b)]
    forwards = [Action(chunk * p + rank, "F", i) for chunk, i in order]
    backwards = [Action((v - 1 - chunk) * p + rank, "I" if split else "B", i) for chunk, i in order]
    lead = 1 if split else 2  # over the next rank; the second forward pass leaves time for the messages
    return _alternate(forwards, backwards, ahead=lead * (p - 1 - rank) + (v - 1) * edges[1] + 1, lag=rank)


def _all(stage: int, kind: str, m: int) -> list[Action]:
    return [Action(stage, kind, i) for i in range(m)]


def _alternate(forwards: list[Action], backwards: list[Action], ahead: int, lag: int = 0) -> list[Action]:
    """`ahead` forward passes, then a backward and a forward in turn. Each W comes `lag` turns after its I."""
    weights = [action._replace(kind="W") for action in backwards if action.kind == "I"]
    row = forwards[:ahead]
    for turn, backward in enumerate(backwards):
        row.append(backward)
        if weights and turn >= lag:
            row.append(weights[turn - lag])
        row += forwards[ahead + turn : ahead + turn + 1]
    return row + weights[max(len(weights) - lag, 0) :]


def fused(rows: Sequence[Sequence[Action]]) -> list[list[Action]]:
    """Joins an I of the first stage, for which nobody waits, with a W that follows at once."""
    joined: list[list[Action]] = [[] for _ in rows]
    for row, actions in zip(joined, rows, strict=True):
        for action in actions:
            if action.stage == 0 and action.kind == "W" and row[-1] == (0, "I", action.microbatch):
                row[-1] = action._replace(kind="B")
            else:
                row.append(action)
    return joined
