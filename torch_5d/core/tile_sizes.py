"""When long rows are computed in tiles, and in how many. It needs no torch, so the planner asks here too.

A tile of tokens is computed again in the backward pass. Under full activation checkpointing, in one of
`ADDING_FAMILIES`, that takes the place of the block's own recomputation. It is then *free*, and tiles start
early. Otherwise they start at a size at which a model's blocks could not all keep their activations anyway.
Groups of heads are never recomputed, and so always free.
"""

from typing import NamedTuple

# Their blocks only add an MLP's result to the residual, so no gradient depends on its values.
ADDING_FAMILIES = (
    *("deepseek_v3", "gpt2", "granite", "granitemoe", "llama", "mistral", "mixtral", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe"),
)


class TileSizes(NamedTuple):
    """Bytes of one tensor: an MLP's gate, the experts' rows, or attention's queries."""

    early: int  # above this, tiles that cost nothing start
    late: int  # above this, all do
    tile: int
    tokens: int  # the fewest in a tile, for each expert, or the matmuls would wait for their weights


GPU = TileSizes(early=2**29, late=2**30, tile=2**28, tokens=1024)
CPU = TileSizes(early=2**24, late=2**30, tile=2**21, tokens=512)


def is_tiled(size: int, on_cpu: bool, free: bool = True) -> bool:
    sizes = CPU if on_cpu else GPU
    return size > (sizes.early if free else sizes.late)


def token_tiles(rows: int, row_bytes: int, on_cpu: bool, experts: int = 1) -> int:
    """For an MLP's tokens, or for the rows of this many experts."""
    sizes = CPU if on_cpu else GPU
    return max(1, min(-(-rows * row_bytes // sizes.tile), rows // (sizes.tokens * experts)))


def head_groups(query_bytes: int, heads: int, kv_heads: int, traders: int, on_cpu: bool) -> int:
    """Under Ulysses, a group keeps a KV head for each of the `traders`, since copies would only take more."""
    most = heads if traders == 1 else kv_heads // traders
    return max(1, min(-(-query_bytes // (CPU if on_cpu else GPU).tile), most))
