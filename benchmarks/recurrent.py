"""Counts a rank's FLOPs and activations for hybrid models under tp=2, cp=2, beside one process's.

    python -m benchmarks.recurrent [--length N]

The models have their default configs' widths, and one period of their layers. Tensors have no data.
"""

import argparse
import contextlib
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.recurrent import fast_kernels

MESH = {"tp": 2, "cp": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {"num_hidden_layers": 4},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp"] * 2 + ["full_attention", "mlp"]},
}


class Count(NamedTuple):
    flops: int
    activations: int  # the bytes that the forward pass saves for the backward pass


def _addmm(total: Any, a: Any, b: Any, *_: Any, **__: Any) -> int:
    """torch's formula does not take an `out_dtype`."""
    return 2 * a[0] * a[1] * b[1]


def _convolution_backward(grad: Any, x: Any, weight: Any, *_: Any, **__: Any) -> int:
    """torch's formula ignores groups, so that it would fall with the square of a rank's channels."""
    return 4 * math.prod(grad) * math.prod(weight[1:])


_FORMULAS = {torch.ops.aten.addmm: _addmm, torch.ops.aten.convolution_backward: _convolution_backward}


def count(config: Any, length: int, mesh: dict[str, int], rank: int, fast: bool) -> Count:
    """With `fast`, the scans hold what their fast kernels do, and their own FLOPs are not seen."""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    saved = {}

    def save(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x if x._base is None else x._base, torch.nn.Parameter):
            saved[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with fake_rank(rank, mesh.get("tp", 1) * mesh.get("cp", 1)) as meter:
        ranks = t5.init_mesh(**mesh, device="meta")
        with meter:
            model = t5.parallelize(empty.train(), ranks, t5.Plan(zero=0, recompute="none"))
            batch = {"input_ids": torch.arange(length, device="cpu")[None] % config.vocab_size}
            with (
                fast_kernels() if fast else contextlib.nullcontext(),
                FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
                torch.autograd.graph.saved_tensors_hooks(save, lambda x: x),
            ):
                model.forward_backward(batch)
    return Count(counter.get_total_flops(), sum(storage.nbytes() for storage in saved.values()))


def shares(config: Any, length: int, fast: bool, ranks: range = range(4)) -> tuple[float, float]:
    """The busiest rank's, of one process's."""
    whole, parts = count(config, length, {}, 0, fast), [count(config, length, MESH, r, fast) for r in ranks]
    return max(x.flops for x in parts) / whole.flops, max(x.activations for x in parts) / whole.activations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    length = parser.parse_args().length
    transformers.logging.set_verbosity_error()
    for name, settings in CONFIGS.items():
        config = AutoConfig.for_model(name, **settings)
        for fast in (False, True):
            flops, activations = shares(config, length, fast, range(0, 4, 3))
            kernels = "fast kernels" if fast else "torch's fallbacks"
            print(f"{name}, {kernels}: FLOPs {flops:.3f}, activations {activations:.3f}")


if __name__ == "__main__":
    main()
