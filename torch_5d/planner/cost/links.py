"""How long a collective takes, by the links that its group crosses."""

from typing import NamedTuple

from torch_5d.config.hardware import Hardware
from torch_5d.planner.shape import ceil_div


class Group(NamedTuple):
    """Ranks that lie `stride` apart. Groups of one kind fill the cluster, and all send at once."""

    ranks: int
    stride: int


class Links:
    def __init__(self, hardware: Hardware, gpus: int) -> None:
        self.hardware, self.gpus = hardware, gpus
        self.measured = {(m.collective, m.ranks, m.stride): m for m in hardware.measured}

    def nodes(self, group: Group) -> int:
        """How many nodes the worst-placed group of this kind touches."""
        span, per_node = group.ranks * group.stride, self.hardware.gpus_per_node
        if self.gpus <= per_node or per_node % span == 0:
            return 1
        straddles = span % per_node != 0 and span < self.gpus
        return min(group.ranks, ceil_div(span, per_node) + straddles)

    def seconds(self, collective: str, sent: float, group: Group, crossing: float | None = None) -> float:
        """For one call, in which a rank sends `sent` bytes.

        Args:
            crossing: The share of those bytes that leave the node. By default a ring's: it leaves each
                node once, over the network cards of all its ranks there.
        """
        if group.ranks == 1 or not sent:
            return 0.0
        if found := self.measured.get((collective, *group)):
            return found.latency_us * 1e-6 + sent / (found.link_gb_per_s * 1e9)
        hardware, nodes = self.hardware, self.nodes(group)
        near, far = hardware.node_latency_us * 1e-6, hardware.network_latency_us * 1e-6
        if collective in ("send", "all_to_all"):
            latency = near if nodes == 1 else far
        else:
            latency = ((group.ranks - nodes) * near + (nodes - 1) * far) * (1 + (collective == "all_reduce"))
        if crossing is None:
            crossing = 1.0 if collective == "send" else 1 / max(group.ranks // nodes, 1)
        crossing *= nodes > 1
        inside = sent * (1 - crossing) / hardware.node_gb_per_s
        return latency + (inside + sent * crossing / hardware.network_gb_per_s) * 1e-9

    def unhidden(self, sending: float, computing: float) -> float:
        """What is left of a transfer that runs beside a computation."""
        return sending - self.hardware.overlap * min(sending, computing)
