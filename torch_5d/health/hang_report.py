"""From the ranks' states to the message: first who is at fault, then where the others wait."""

from collections import defaultdict
from collections.abc import Sequence

from torch_5d.core.comm.rank_errors import describe_ranks
from torch_5d.health.rank_state import RankState

_LINES = 12


def silent(states: Sequence[RankState], size: int) -> list[int]:
    return sorted(set(range(size)) - {state.rank for state in states})


def verdict(states: Sequence[RankState], size: int, cause: str) -> str:
    alike: dict[tuple[str, str, str], list[RankState]] = defaultdict(list)
    for state in sorted(states, key=lambda state: state.rank):
        alike[state.place, state.wait, state.line].append(state)
    groups, gone = list(alike.values()), silent(states, size)
    busy = sorted((group for group in groups if not group[0].wait), key=lambda group: -group[0].idle)
    if gone:
        guilty, verb = set(gone), "does" if len(gone) == 1 else "do"
        head = f"{describe_ranks(gone)} {verb} not answer: dead, stopped by a signal, or cut off."
    elif busy:
        guilty, first = {state.rank for state in busy[0]}, busy[0][0]
        verb = "is" if len(guilty) == 1 else "are"
        head = f"{describe_ranks(guilty)} {verb} stuck {first.place}, at {first.line}."
        groups.remove(busy[0])
    elif guilty := _hung_gpus(states):
        head = f"the GPU of {describe_ranks(guilty)} is stuck in a kernel."
        if len(guilty) > 1:
            head = (
                f"a GPU among {describe_ranks(guilty)} is stuck in a kernel, or a link between them is down."
            )
    else:
        guilty = _out_of_step(states)
        head = "every rank waits for another"
        head += f", and {describe_ranks(guilty)} in another call than most." if guilty else "."
    # Those who wait for the guilty say most, and after them the unusual.
    groups.sort(key=lambda group: (not any(guilty.intersection(n.peers) for n in group), len(group)))
    lines = [f"{head[0].upper()}{head[1:]} {cause}", *(f"  {where(group)}" for group in groups[:_LINES])]
    if rest := [state.rank for group in groups[_LINES:] for state in group]:
        lines.append(f"  {len(rest)} more ranks are in {len(groups) - _LINES} other places")
    return "\n".join(lines)


def _hung_gpus(states: Sequence[RankState]) -> set[int]:
    """The GPUs that have work left, and wait for no rank that is behind them in a group's collectives."""
    least: dict[str, tuple[int, bool]] = {}  # For each group, the progress of its last rank.
    for state in states:
        for group, number in state.completed.items():
            progress = number, state.next_group == group
            least[group] = min(least.get(group, progress), progress)
    return {
        state.rank
        for state in states
        if state.in_kernel
        and not (state.next_group and least[state.next_group] < (state.completed[state.next_group], True))
    }


def _out_of_step(states: Sequence[RankState]) -> set[int]:
    calls: dict[str, set[int]] = defaultdict(set)
    for state in sorted(states, key=lambda state: state.rank):
        calls[state.place.partition(", stage")[0]].add(state.rank)
    return {state.rank for state in states} - max(calls.values(), key=len)


def where(states: Sequence[RankState]) -> str:
    """One line for ranks that are in the same place."""
    first, peers = states[0], {peer for state in states for peer in state.peers}
    doing = (
        first.wait + (f", waiting for {describe_ranks(peers)}" if peers else "")
        if first.wait
        else f"at {first.line}"
    )
    return f"{describe_ranks(state.rank for state in states)} {first.place}: {doing}"
