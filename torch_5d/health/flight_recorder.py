"""How far a GPU has come through its collectives, by NCCL's flight recorder."""

from typing import Any, NamedTuple

from torch_5d.core import compat
from torch_5d.health.rank_state import over


class CollectiveProgress(NamedTuple):
    unfinished: str  # the oldest call that has not ended, in words, if there is one
    next_group: str  # its group, if it is a collective: each rank numbers sends and receives differently
    completed: dict[str, int]  # for each group, the sequence number of the last collective that ended


def progress() -> CollectiveProgress:
    oldest: dict[str, Any] | None = None
    ended: set[str] = set()
    completed: dict[str, int] = {}
    # A batch of sends and receives has an entry for each, and a last one for them all. Only that one is
    # ever retired. But a group runs its calls in turn, so all that precedes a finished call has finished.
    for entry in reversed(compat.recorded_collectives()):
        group, collective = entry["process_group"][0], not entry["is_p2p"]
        if group in ended:
            continue
        if entry["retired"] or entry["state"] == "completed":
            ended.add(group)
            completed[group] = entry["collective_seq_id"]
        else:
            oldest, completed[group] = entry, entry["collective_seq_id"] - collective
    if oldest is None:
        return CollectiveProgress("", "", completed)
    group, purpose = oldest["process_group"]
    return CollectiveProgress(
        over(oldest["profiling_name"], purpose), "" if oldest["is_p2p"] else group, completed
    )
