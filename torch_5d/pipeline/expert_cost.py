"""What routed experts cost beyond their multiplications, for cutting a model into stages.

A dense matrix meets all of a microbatch's tokens, and its matmul hides the rest. A small expert's does not:
each token is copied, activated and summed once for each of its experts, and each expert's weights are read,
and its gradient added up, for few tokens. Both are counted in the multiplications that take as long.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    per_number: float  # multiplications in the time that one number is read or written outside a matmul
    fixed_rows: float  # the rows whose matmuls take as long as an expert's weights do in each microbatch
    tokens: int  # of a usual microbatch. Stages are cut before any batch is seen


# From the planner's H100: 395 T multiplications/s against 2.05 TB/s, and 14 bytes a weight at 2.85 TB/s.
_GPU = Rates(385, 650, 8192)
_CPU = Rates(30, 40, 1024)  # from a profile in fp32
_CPU_16_BITS = Rates(90, 160, 1024)  # Its matmuls are three times as fast, and its gradients are widened.


def rates_of(on_cpu: bool, itemsize: int) -> Rates:
    """`itemsize` is that of the numbers that blocks compute with."""
    return _GPU if not on_cpu else _CPU_16_BITS if itemsize <= 2 else _CPU


def expert_overhead(rates: Rates, hidden: int, width: int, top_k: int, held: float) -> float:
    """Multiplications to add to a token's forward pass through one layer of gated experts.

    `held` is the number of whole experts on a tensor group, whose ranks share the microbatch's tokens.
    """
    moved = top_k * (3 * hidden + 7 * width)  # a copy, a sum, the activation and the router's weight
    return rates.per_number * moved + 3 * hidden * width * held * rates.fixed_rows / rates.tokens
