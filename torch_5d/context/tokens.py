"""One microbatch's tokens, and the tiles and messages that attention over them needs."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.context import order
from torch_5d.context.masks import Band, Documents
from torch_5d.context.tiles import Grain, Tile, plan_tiles
from torch_5d.core.errors import divisors, suggest
from torch_5d.core.operators import handle

TRANSPORTS = ("ring", "all-gather", "ulysses", "ulysses-ring")


class Step(NamedTuple):
    """One turn of the ring: this rank lends keys to one peer, and computes on those of another."""

    borrower: int
    lent: list[slice]  # Places in this rank's keys.
    owner: int
    borrowed: int  # A count of keys.
    tiles: list[Tile]

    @property
    def lent_count(self) -> int:
        return sum(place.stop - place.start for place in self.lent)


class Route(NamedTuple):
    tiles: list[Tile]  # On this rank's own keys, or on all of them after an all-gather.
    steps: list[Step]
    widest: int = 0  # The most keys in one message.


class Tokens:
    """Describes a microbatch to `attend`. Make one, and share it between all layers.

    `documents` (ids) and `padding` (true where hidden) are [batch, length] in natural order, the same on
    every rank. Padding hides a token as a key; a negative id hides it as a query too. Each rank's
    length is a multiple of `multiple`. "ulysses-ring" trades heads among `ranks_per_node` neighbours in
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
        transport: str = "ring",
        ranks_per_node: int | None = None,
    ) -> None:
        self.group, self.length, self.multiple = group, length, multiple
        self.size, self.rank = (1, 0) if group is None else (group.size(), group.rank())
        self.local_length = order.local_length(length, self.size, multiple)
        self.plain = self.size == 1 and documents is None and padding is None
        self.inner = _inner_size(transport, self.size, ranks_per_node)  # Ranks that trade heads.
        self.gathers = transport == "all-gather" and self.size > 1
        self.documents = Documents(length, documents, padding)
        self.connected = False  # Whether a collective has run on the group for these tokens.
        self.handle = handle(self)
        self._routes: dict[tuple[Band, Grain], Route] = {}

    @cached_property
    def positions(self) -> Tensor:
        return order.local_positions(self.length, self.size, self.rank, self.multiple)

    def route(self, band: Band, grain: Grain) -> Route:
        if (band, grain) not in self._routes:
            self._routes[band, grain] = self._plan(band, grain)
        return self._routes[band, grain]

    def _plan(self, band: Band, grain: Grain) -> Route:
        # Neighbours that trade heads hold, together, one share of a shorter ring's zig-zag.
        size = self.size // self.inner
        me, lane = divmod(self.rank, self.inner)
        held = [order.spans(self.local_length * self.inner, size, rank) for rank in range(size)]

        def tiles(keys: list[range]) -> list[Tile]:
            return plan_tiles(held[me], keys, self.documents, band, grain)

        if self.gathers or size == 1:
            return Route(tiles([range(self.local_length * self.size)]), [])
        reach = [[self.documents.reach(span, band) for span in spans] for spans in held]
        steps = []
        for turn in range(1, size):
            borrower, owner = (me + turn) % size, (me - turn) % size
            lent = _places(held[me], _needed(held[me], reach[borrower]))
            keys = [span for span in _needed(held[owner], reach[me]) if span]
            borrower, owner = borrower * self.inner + lane, owner * self.inner + lane
            steps.append(Step(borrower, lent, owner, sum(map(len, keys)), tiles(keys)))
        return Route(tiles(held[me]), steps, max(max(s.borrowed, s.lent_count) for s in steps))


def _needed(keys: list[range], reach: list[range]) -> list[range]:
    """The part of each span of keys that is in reach. Owner and borrower both work it out."""
    return [order.hull([order.overlap(span, seen) for seen in reach]) for span in keys]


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
