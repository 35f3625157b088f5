"""The papers' closed forms, in their letters.

    psi parameters    n ranks    s sequence    b microbatch    h hidden    a heads    t tensor ranks

The memory model describes this library and not the papers, so it departs from these where the code does.
"""

from torch_5d.planner.cost.formulas import all_gather


def zero_memory(psi: float, n: int, stage: int, gradient_bytes: int = 2) -> float:
    """Bytes a rank under mixed-precision Adam (Rajbhandari et al., 2020): 2 + 2 + 12 for a parameter."""
    optimizer, gradients, weights = (n if stage >= level else 1 for level in (1, 2, 3))
    return psi * (12 / optimizer + gradient_bytes / gradients + 2 / weights)


def zero_passes(stage: int, microbatches: int) -> tuple[int, int]:
    """How often a step gathers the weights, and scatters their gradients. An all-reduce is one of each."""
    return 2 * microbatches if stage == 3 else 1, microbatches if stage >= 2 else 1


def zero_traffic(psi: float, stage: int, microbatches: int) -> float:
    """Elements a step, on many ranks."""
    return psi * sum(zero_passes(stage, microbatches))


def tensor_traffic(b: int, s: int, h: int, t: int, gathers_again: bool = False) -> float:
    """Elements a layer and microbatch, forward and backward, with or without sequence parallelism."""
    return (10 if gathers_again else 8) * all_gather(b * s * h, t)


def pipeline_traffic(b: int, s: int, h: int) -> int:
    """Elements a boundary and microbatch, each way."""
    return b * s * h


def ring_traffic(block: float, n: int) -> float:
    """With no mask: the other ranks' keys and values forward, and backward those and their gradients."""
    return 3 * (n - 1) * block


def gpt_activations(
    s: int, b: int, h: int, a: int, t: int = 1, sequence_parallel: bool = False, selective: bool = False
) -> float:
    """Bytes that a GPT layer keeps in 16 bits (Korthikanti et al., 2022)."""
    scores = 0.0 if selective else 5 * a * s / (h * t)
    return s * b * h * (10 / (t if sequence_parallel else 1) + 24 / t + scores)
