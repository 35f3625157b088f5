"""Whole steps with compiled blocks. A block that falls back to eager fails its check."""

from functools import partial

from benchmarks.gpu import models
from benchmarks.gpu.models import ALL_EXPERTS, BF16

_STEPS = {
    "llama": {"microbatches": 2} | BF16,
    "experts, split": {"schedule": "zb-h1", "microbatches": 2} | ALL_EXPERTS,
    "fp8": {"fp8": True} | BF16,
    "gemma2": {"family": "gemma2"} | BF16,
    "selective recomputation": {"recompute": "selective", "kind": "padded"} | BF16,
}


def checks(options):
    chosen = list(_STEPS)[: 1 if options.small else None]
    return {name: partial(models.step, options, compile=True, **_STEPS[name]) for name in chosen}
