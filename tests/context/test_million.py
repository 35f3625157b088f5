"""One rank of a million-token run, on a fake process group."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import torch_5d as t5
from tests.tiny import tiny

LENGTH, CP = 2**20, 64


class Largest(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.numel = {True: 0, False: 0}  # of floats, and of token numbers and flags

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else (result,):
            if isinstance(x, torch.Tensor):
                self.numel[x.is_floating_point()] = max(self.numel[x.is_floating_point()], x.numel())
        return result


def test_nothing_but_token_numbers_has_the_whole_length():
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=CP)
    try:
        model = t5.parallelize(tiny("mistral", num_hidden_layers=1, sliding_window=64), t5.init_mesh(cp=CP))
        batch = {
            "input_ids": torch.arange(LENGTH)[None] // 300_000,
            "position_ids": torch.arange(LENGTH)[None] % 300_000,
        }
        with Largest() as largest:
            model.forward_backward(batch)
    finally:
        dist.destroy_process_group()
    assert model.metrics["tokens"] == LENGTH - 4
    assert largest.numel[True] <= 37 * LENGTH // CP  # this rank's logits
    assert largest.numel[False] <= LENGTH
