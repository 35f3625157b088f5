"""The bytes of a collective on `n` ranks."""


def all_gather(size: float, n: int) -> float:
    """What each rank sends in a ring, of a whole of `size`. A reduce-scatter sends the same."""
    return size * (n - 1) / n


def all_reduce(size: float, n: int) -> float:
    return 2 * all_gather(size, n)
