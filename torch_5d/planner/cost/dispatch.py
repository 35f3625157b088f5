"""Where a rank's tokens go when experts are evenly loaded. A token goes to a node, and to a rank, once."""

from typing import NamedTuple

from torch_5d.expert.even_load import EvenLoad, share_reaching
from torch_5d.planner.layout import Slice, Workload
from torch_5d.planner.shape import ceil_div


class TokenFlow(NamedTuple):
    """Counts of rows, for one microbatch on the rank with most experts."""

    experts: int
    width: int  # of each, on this rank
    tokens: float  # that it routes
    pairs: float  # of a token and one of its experts
    hops: tuple[float, ...]  # that arrive in each hop, its own included
    sent: tuple[float, ...]  # to other ranks, in each hop


def flow(work: Workload, part: Slice) -> TokenFlow:
    experts = work.shape.experts
    assert experts is not None
    tokens, here = part.tokens(work)[0] / part.tp, ceil_div(experts.total, part.ep)
    ranks, per_node = part.dispatch.ranks, work.hardware.gpus_per_node
    load = EvenLoad(experts.total, experts.chosen, experts.nodes, experts.max_nodes)
    pairs = tokens * ranks * experts.chosen * here / experts.total
    arriving = tokens * ranks * share_reaching(load, range(here))
    ways = [(arriving, ranks)] * (ranks > 1)
    if ranks > per_node > 1 and ranks % per_node == 0:
        nodes = ranks // per_node
        on_node = here * ceil_div(per_node, part.expert_tp)
        ways = [(tokens * nodes * share_reaching(load, range(on_node)), nodes), (arriving, per_node)]
    hops, sent = tuple(rows for rows, _ in ways), tuple(rows * (n - 1) / n for rows, n in ways)
    return TokenFlow(here, ceil_div(experts.width, part.expert_tp), tokens, pairs, hops, sent)
