"""Which features, heads and vocabulary entries each tensor rank gets."""

from torch_5d.core.errors import PlanError
from torch_5d.core.shard_spec import ShardSpec, chunk, even


def share(length: int, ranks: int, rank: int) -> range:
    """As `torch.chunk`, which needs no padding, unless that would leave a rank with nothing."""
    return chunk(length, ranks, rank) if chunk(length, ranks, ranks - 1) else even(length, ranks, rank)


def heads_of(heads: int, kv_heads: int, ranks: int, rank: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Its KV heads all serve equally many of its query heads.

    With enough KV heads, ranks take whole groups: 9 and 3 on two ranks are (6, 2) and (3, 1).
    With fewer than ranks, several ranks hold a copy of one and divide its group.
    """
    if heads < ranks:
        raise PlanError(f"tp={ranks} is more than the model's {heads} heads. Use tp={heads} or less.")
    group = heads // kv_heads
    if kv_heads >= ranks:
        kv = even(kv_heads, ranks, rank)
        return range(kv.start * group, kv.stop * group), kv
    head = next(head for head in range(kv_heads) if rank in even(ranks, kv_heads, head))
    holders = even(ranks, kv_heads, head)
    own = even(group, len(holders), rank - holders.start)
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def kv_heads_of(kv_heads: int, ranks: int, rank: int) -> range:
    """They do not depend on the number of query heads."""
    return heads_of(kv_heads * ranks, kv_heads, ranks, rank)[1]


def by_features(dim: int, length: int, parts: int, ranks: int) -> ShardSpec:
    """Each of `parts` fused projections is cut alike."""
    width, extra = divmod(length, parts)
    if extra:
        raise PlanError(f"its {length} features are not {parts} equal parts. Correct `parts`.")
    if width < ranks:
        raise PlanError(f"tp={ranks} is more than its {width} features. Use tp={width} or less.")
    own = [share(width, ranks, rank) for rank in range(ranks)]
    spans = (tuple(range(i * width + r.start, i * width + r.stop) for i in range(parts)) for r in own)
    return ShardSpec(dim, tuple(spans))


def by_heads(dim: int, length: int, parts: str, heads: int, kv_heads: int, ranks: int) -> ShardSpec:
    """`parts` names the fused projections in order: q has a slice for each head, k and v for each KV head."""
    counts = [heads if part == "q" else kv_heads for part in parts]
    size, extra = divmod(length, sum(counts))
    if extra:
        raise PlanError(
            f"its {length} features are not {sum(counts)} whole heads. Correct `heads` or `parts`."
        )
    starts = [size * sum(counts[:i]) for i in range(len(parts))]
    ranges = []
    for rank in range(ranks):
        query, kv = heads_of(heads, kv_heads, ranks, rank)
        own = [query if part == "q" else kv for part in parts]
        ranges.append(
            tuple(range(s + r.start * size, s + r.stop * size) for s, r in zip(starts, own, strict=True))
        )
    cut = ShardSpec(dim, tuple(ranges))
    # Copies of a KV head are summed shard against shard, so they must lie at the same place in each.
    if cut.overlaps and "q" in parts and len(set(cut.sizes)) > 1:
        raise PlanError(
            f"tp={ranks} copies the {kv_heads} KV heads of this fused projection, and divides its {heads} "
            f"query heads unevenly. Use a tp that divides {heads}, or tp={kv_heads}."
        )
    return cut
