"""Where a rank's saved activations are, pass by pass, when they are offloaded."""

from collections import deque

from torch_5d.pipeline.offload import OffloadOrder, Pass, must_have_left
from torch_5d.planner.cost.memory_simulator import MemorySimulator

_PAGE = 2**24  # bytes, as in the link to the host


def _in_pages(size: float) -> float:
    return size + -size % _PAGE


class StashTracker:
    """Takes what is on the host off the simulator's activations. With no `order`, nothing goes there."""

    def __init__(self, simulator: MemorySimulator, order: OffloadOrder | None) -> None:
        self.simulator, self.order = simulator, order
        self.clock, self.on_host, self.most = 0, 0.0, 0.0
        self._leaving = deque[tuple[int, float, float]]()  # since when, its bytes, and those that travel
        self._away: dict[Pass, tuple[float, float]] = {}  # by the pass that needs each
        self._fetched: dict[Pass, tuple[float, float]] = {}

    def begin(self, now: Pass) -> None:
        if (order := self.order) is None:
            return
        self.clock += 1
        leaving, away, fetched = self._leaving, self._away, self._fetched
        while leaving and must_have_left(
            order.window, self.clock - leaving[0][0], int(sum(x[2] for x in leaving))
        ):
            self.simulator.activations -= leaving.popleft()[1]
        for one in order.due(now, lambda x: int((away.get(x) or fetched.get(x, (0, 0)))[1])):
            if one in away:
                fetched[one] = away.pop(one)
                self.simulator.activations += fetched[one][1]
        following = order.due(now, lambda _: 0)[1:]
        for one in [now, *following[: len(following) > 1]]:
            size, travelled = fetched.pop(one, (0.0, 0.0))
            self.simulator.activations += size - travelled
            self.on_host -= _in_pages(travelled)

    def leave(self, maker: Pass, size: float, spared: float) -> None:
        """`spared` of its bytes are gathered again from the other tensor ranks."""
        if self.order is not None and size and (taker := self.order.taker(maker)):
            self._leaving.append((self.clock, size, size - spared))
            self._away[taker] = size, size - spared
            self.on_host += _in_pages(size - spared)
            self.most = max(self.most, self.on_host)
