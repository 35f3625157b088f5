"""One microbatch's tokens, and the kernel calls and messages that attention over them needs."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.config.options import TRANSPORTS
from torch_5d.context import buffers, zigzag
from torch_5d.context.costs import TokenCosts
from torch_5d.context.layout import TokenLayout
from torch_5d.core.errors import divisors, suggest
from torch_5d.core.operators import handle
from torch_5d.kernels.attention.backends import Backend, Planner
from torch_5d.kernels.attention.call import KernelCall
from torch_5d.kernels.attention.masks import Band, Documents, hull, meeting, overlap
from torch_5d.kernels.attention.regions import Mask

if TYPE_CHECKING:
    from torch_5d.context.lending import Lending


class RingStep(NamedTuple):
    """One turn of the ring: this rank lends keys to one peer, and computes on those of another."""

    borrower: int
    lent: list[slice]  # Places in this rank's keys.
    owner: int
    borrowed: int  # A count of keys.
    calls: list[KernelCall]

    @property
    def lent_count(self) -> int:
        return sum(place.stop - place.start for place in self.lent)


class RingRoute(NamedTuple):
    calls: list[KernelCall]  # On this rank's own keys, or on all of them after an all-gather.
    steps: list[RingStep]
    # The work of `calls`, to go before the steps and after them.
    halves: tuple[list[KernelCall], list[KernelCall]]
    only: KernelCall | None = None  # The one call, if it takes all tokens and none has to travel.


class Tokens:
    """Describes a microbatch to `attend`. Make one, and share it between all layers.

    These are [batch, length] in natural order, and the same on every rank:
      documents  Ids. A token sees only its own id, and a negative one hides it as a query and as a key.
      padding    True where a token is hidden as a key.
      parents    The place of the token before each in its sequence, or -1. A token then sees itself and its
                 ancestors, at distances that count only those, and `documents` only hides. Depth-first
                 order makes the fewest calls.
      spans      Ids. A run of one that is not negative sees itself both ways, as an image may.

    Each rank's length is a multiple of `multiple`. With `costs`, if `balanced`, long documents get zig-zags
    of their own, which evens out the work. "ulysses-ring" trades heads among `ranks_per_node` neighbours in
    the group, or the most below that which divide it. No transport needs a group of its own.
    """

    def __init__(
        self,
        group: ProcessGroup | None,
        length: int,
        *,
        multiple: int = 1,
        documents: Tensor | None = None,
        padding: Tensor | None = None,
        parents: Tensor | None = None,
        spans: Tensor | None = None,
        costs: TokenCosts | None = None,
        balanced: bool = True,
        transport: str = "ring",
        ranks_per_node: int | None = None,
    ) -> None:
        self.group, self.length, self.multiple = group, length, multiple
        self.size, self.rank = (1, 0) if group is None else (group.size(), group.rank())
        self.local_length = zigzag.local_length(length, self.size, multiple)
        self.plain = self.size == 1 and all(x is None for x in (documents, padding, parents, spans))
        self.inner = _inner_size(transport, self.size, ranks_per_node)  # Ranks that trade heads.
        self.gathers = transport == "all-gather" and self.size > 1
        self.documents = Documents(length, documents, padding, parents, spans)
        self.layout = TokenLayout(self.documents, self.local_length, self.size, self.inner, costs, balanced)
        self.buffers = buffers.shared_by(group)
        self.handle = handle(self)
        self.lending: Lending | None = None  # Its loans of heads between data ranks.
        self._routes: dict[tuple[Band, Backend], RingRoute] = {}
        self._settings: dict[str, Any] = {"multiple": multiple, "costs": costs, "balanced": balanced}
        self._settings |= {"transport": transport, "ranks_per_node": ranks_per_node}

    def alike(self, length: int, **described: Any) -> "Tokens":
        """Other tokens, shared out in the same way."""
        return Tokens(self.group, length, **described, **self._settings)

    @cached_property
    def positions(self) -> Tensor:
        """Of each of this rank's tokens. Those from `length` on are padding."""
        return self.layout.positions(self.rank)

    def route(self, band: Band, backend: Backend) -> RingRoute:
        if (route := self._routes.get((band, backend))) is None:
            route = self._routes[band, backend] = self._plan(band, backend)
        return route

    def borrowed(self, band: Band) -> list[list[int]]:
        """How many keys each share of the ring takes from each other one."""
        held, reach = self.layout.shares, self._reach(Mask(self.documents, band))
        return [
            [sum(map(len, _needed(keys, seen))) * (i != j) for j, keys in enumerate(held)]
            for i, seen in enumerate(reach)
        ]

    def _reach(self, mask: Mask) -> list[list[range]]:
        return [[seen for span in spans for seen in mask.reach(span) if seen] for spans in self.layout.shares]

    def _plan(self, band: Band, backend: Backend) -> RingRoute:
        # Neighbours that trade heads hold, together, one share of a shorter ring.
        size = self.size // self.inner
        me, lane = divmod(self.rank, self.inner)
        held, mask = self.layout.shares, Mask(self.documents, band)
        planner = Planner(backend, mask, held[me])
        if self.gathers or size == 1:
            calls, length = planner.calls([range(self.local_length * self.size)]), self.local_length
            alone = self.size == 1 and len(calls) == 1 and calls[0].covers(backend.rows, length, length)
            return RingRoute(calls, [], (calls, []), calls[0] if alone else None)
        reach, steps = self._reach(mask), []
        for turn in range(1, size):
            borrower, owner = (me + turn) % size, (me - turn) % size
            lent = _places(held[me], _needed(held[me], reach[borrower]))
            keys = [span for span in _needed(held[owner], reach[me]) if span]
            borrower, owner = borrower * self.inner + lane, owner * self.inner + lane
            steps.append(RingStep(borrower, lent, owner, sum(map(len, keys)), planner.calls(keys)))
        own = planner.calls(held[me])
        return RingRoute(own, steps, planner.halves(own))


def _needed(keys: list[range], reach: list[range]) -> list[range]:
    """The part of each span of keys that is in reach. Owner and borrower both work it out."""
    parts: list[list[range]] = [[] for _ in keys]
    for seen in reach:
        for index in meeting(keys, seen):
            parts[index].append(overlap(keys[index], seen))
    return [found[0] if len(found) == 1 else hull(found) for found in parts]


def _places(held: list[range], parts: list[range]) -> list[slice]:
    places, at = [], 0
    for span, part in zip(held, parts, strict=True):
        if part:
            places.append(slice(at + part.start - span.start, at + part.stop - span.start))
        at += len(span)
    return places


def _inner_size(transport: str, size: int, ranks_per_node: int | None) -> int:
    if transport not in TRANSPORTS:
        raise ValueError(f"There is no transport {transport!r}. {suggest(str(transport), TRANSPORTS)}")
    if transport != "ulysses-ring":
        return size if transport == "ulysses" else 1
    if ranks_per_node is None or ranks_per_node < 1:
        raise ValueError(
            f"'ulysses-ring' needs ranks_per_node of at least 1, and got {ranks_per_node}. "
            f"Pass how many of the group's {size} ranks share a node."
        )
    return max(d for d in divisors(size) if d <= ranks_per_node)
