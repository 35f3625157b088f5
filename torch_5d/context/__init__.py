"""Context parallelism: each rank holds a share of every sequence, and attention stays exact."""

from torch_5d.context.attention import ring_attention
from torch_5d.context.sharding import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
