"""From the ranks' notes to the message: first who is at fault, then where the others wait."""

from collections import defaultdict
from collections.abc import Sequence

from torch_5d.core.rank_errors import describe_ranks
from torch_5d.health.rank_state import RankState

_LINES = 12


def silent(notes: Sequence[RankState], size: int) -> list[int]:
    return sorted(set(range(size)) - {note.rank for note in notes})


def verdict(notes: Sequence[RankState], size: int, cause: str) -> str:
    alike: dict[tuple[str, str, str], list[RankState]] = defaultdict(list)
    for note in sorted(notes, key=lambda note: note.rank):
        alike[note.place, note.wait, note.line].append(note)
    groups, gone = list(alike.values()), silent(notes, size)
    busy = sorted((group for group in groups if not group[0].wait), key=lambda group: -group[0].idle)
    if gone:
        guilty, verb = set(gone), "does" if len(gone) == 1 else "do"
        head = f"{describe_ranks(gone)} {verb} not answer: dead, stopped by a signal, or cut off."
    elif busy:
        guilty, first = {note.rank for note in busy[0]}, busy[0][0]
        verb = "is" if len(guilty) == 1 else "are"
        head = f"{describe_ranks(guilty)} {verb} stuck {first.place}, at {first.line}."
        groups.remove(busy[0])
    elif guilty := _hung_gpus(notes):
        head = f"the GPU of {describe_ranks(guilty)} is stuck in a kernel."
        if len(guilty) > 1:
            head = (
                f"a GPU among {describe_ranks(guilty)} is stuck in a kernel, or a link between them is down."
            )
    else:
        guilty = _out_of_step(notes)
        head = "every rank waits for another"
        head += f", and {describe_ranks(guilty)} in another call than most." if guilty else "."
    # Those who wait for the guilty say most, and after them the unusual.
    groups.sort(key=lambda group: (not any(guilty.intersection(n.peers) for n in group), len(group)))
    lines = [f"{head[0].upper()}{head[1:]} {cause}", *(f"  {where(group)}" for group in groups[:_LINES])]
    if rest := [note.rank for group in groups[_LINES:] for note in group]:
        lines.append(f"  {len(rest)} more ranks are in {len(groups) - _LINES} other places")
    return "\n".join(lines)


def _hung_gpus(notes: Sequence[RankState]) -> set[int]:
    """The GPUs that have work left, and wait for no rank that is behind them in a group's collectives."""
    least: dict[str, tuple[int, bool]] = {}  # For each group, the progress of its last rank.
    for note in notes:
        for group, number in note.completed.items():
            progress = number, note.next_group == group
            least[group] = min(least.get(group, progress), progress)
    return {
        note.rank
        for note in notes
        if note.in_kernel
        and not (note.next_group and least[note.next_group] < (note.completed[note.next_group], True))
    }


def _out_of_step(notes: Sequence[RankState]) -> set[int]:
    calls: dict[str, set[int]] = defaultdict(set)
    for note in sorted(notes, key=lambda note: note.rank):
        calls[note.place.partition(", stage")[0]].add(note.rank)
    return {note.rank for note in notes} - max(calls.values(), key=len)


def where(notes: Sequence[RankState]) -> str:
    """One line for ranks that are in the same place."""
    first, peers = notes[0], {peer for note in notes for peer in note.peers}
    doing = (
        first.wait + (f", waiting for {describe_ranks(peers)}" if peers else "")
        if first.wait
        else f"at {first.line}"
    )
    return f"{describe_ranks(note.rank for note in notes)} {first.place}: {doing}"
