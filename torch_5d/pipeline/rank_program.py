"""A table with its messages: what one rank posts, waits for and runs, in order.

Note [Message order]
    NCCL gives a rank one queue, in which a send blocks all that is behind it until its receive is at the
    head of the peer's queue. So all messages of a step are put in one order, that of their simulated
    departures, and each rank posts its sends and receives in that order. The earliest message not yet
    delivered is then at the head of both its queues, and what makes it needs only earlier messages:
    nothing can deadlock, however far the real costs are from the simulated ones.
"""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.simulator import remote_sources, simulate
from torch_5d.pipeline.table import Action, Pair, Table

SENDS_IN_FLIGHT = 4  # bounds the tensors that a rank keeps alive for a slower peer


class Message(NamedTuple):
    taker: Action  # names the message
    peer: int


class RankStep(NamedTuple):
    """Wait for the action's input and for `settle`, run it, hand on its result, and post `receives`."""

    action: Action
    paired: bool  # it runs together with the next step
    settle: tuple[Action, ...]  # earlier sends, by taker
    result: Message | None  # its peer may be this rank
    receives: tuple[Message, ...]


class RankProgram(NamedTuple):
    receives: tuple[Message, ...]  # posted before the first step
    steps: tuple[RankStep, ...]


@lru_cache(maxsize=64)
def program(table: Table, rank: int) -> RankProgram:
    """See Note [Message order]."""
    actions = table.actions(rank)
    takers = {maker: taker for taker, maker in table.source.items()}
    results = [Message(takers[a], table.rank_of[takers[a]]) if a in takers else None for a in actions]
    sends = [result.taker if result and result.peer != rank else None for result in results]
    receives = _receives(table, rank, sends)
    paired = {cell.forward for cell in table.rows[rank] if isinstance(cell, Pair)}
    steps = [
        RankStep(action, action in paired, settle, result, tuple(later))
        for action, settle, result, later in zip(
            actions, _settled(actions, sends, paired), results, receives[1:], strict=True
        )
    ]
    return RankProgram(tuple(receives[0]), tuple(steps))


@lru_cache(maxsize=4)
def _departures(table: Table) -> dict[Action, tuple[float, int, int]]:
    """For each action, the place of its end in the order of all messages."""
    cost = table.costs.by_kind(table.stages)
    # An action that took no time could tie with the one that it waits for.
    least = 1e-3 * max(*cost["F"], *cost["B"], table.costs.hop, table.costs.overhead) or 1.0
    f, i, w = (tuple(max(x, least) for x in cost[kind]) for kind in "FIW")
    spans = simulate(table, Costs(f, i, w, table.costs.hop, table.costs.overhead), joint=True).spans
    takers, rank_of = remote_sources(table), table.rank_of
    # Of messages that leave together, those on every other link go first; in rank order they would queue.
    return {
        action: (spans[action][1], min(rank, rank_of[takers.get(action, action)]) % 2, rank)
        for action, rank in rank_of.items()
    }


def _receives(table: Table, rank: int, sends: list[Action | None]) -> list[list[Message]]:
    """The receives to post before each action, and after the last."""
    departure, actions = _departures(table), table.actions(rank)
    incoming = sorted(
        (departure[maker], Message(action, table.rank_of[maker]))
        for action in actions
        if (maker := table.source.get(action)) and table.rank_of[maker] != rank
    )
    slots: list[list[Message]] = [[] for _ in range(len(actions) + 1)]
    ended = 0
    for leaves, transfer in incoming:
        while departure[actions[ended]] < leaves:
            ended += 1
        # One action earlier than needed, unless that would pass a send.
        slots[ended - 1 if ended and not sends[ended - 1] else ended].append(transfer)
    return slots


def _settled(
    actions: list[Action], sends: list[Action | None], paired: set[Action]
) -> list[tuple[Action, ...]]:
    """The sends to wait for before each action: the oldest of too many, and one whose answer has come."""
    flying: deque[Action] = deque()
    settled = []
    for index, (stage, kind, microbatch) in enumerate(actions):
        due = []
        answered = Action(stage + 1, "F", microbatch)
        if kind in "BI" and answered in flying:
            flying.remove(answered)
            due.append(answered)
        # A pair's backward part may start before its forward part has sent.
        unsent = int(index > 0 and actions[index - 1] in paired)
        while len(flying) >= SENDS_IN_FLIGHT + unsent:
            due.append(flying.popleft())
        settled.append(tuple(due))
        if send := sends[index]:
            flying.append(send)
    return settled
