"""What `print(model)` shows, on one rank of a fake world, where no collective could help."""

import contextlib

import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from tests.tiny import tiny


@contextlib.contextmanager
def laid_out(model, rank, size, mesh, **plan):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield t5.parallelize(model, t5.init_mesh(**mesh, device="cpu"), t5.Plan(**plan))
    finally:
        dist.destroy_process_group()


def test_every_rank_prints_the_same_and_its_own_row_is_true():
    printed = set()
    for rank in (0, 3, 6):
        model = tiny("mixtral", num_local_experts=3, num_key_value_heads=1, num_hidden_layers=2)
        with laid_out(model, rank, 8, {"pp": 2, "tp": 2}, ep=2, param_dtype=torch.bfloat16) as model:
            printed.add(text := str(model))
            held = sum(p.to_local().numel() for p in model.parameters())
        (row,) = [line for line in text.splitlines() if line.startswith(f"  {rank} ")]
        assert row.split()[2] == f"{held:,}"
    (text,) = printed
    assert "Shard(0) over tp=2 (KV heads copied), Shard(0) over 2 ZeRO ranks" in text
    assert "Shard(0) over ep=2 (uneven)" in text


def test_16384_ranks_fit_on_a_screen():
    model = tiny("llama", num_hidden_layers=4)
    with laid_out(model, 9000, 16384, {"pp": 4, "dp_replicate": 128, "tp": 4}) as model:
        lines = str(model).splitlines()
    assert len(lines) < 30
    assert_expected_inline(
        "\n".join(lines[-6:]),
        """\
  memory of the fullest rank in each row, without activations:
  ranks        pp rank  parameters  weights  gradients    AdamW  gathered    total
  0-4095       0               136    544 B      544 B  1.1 KiB   5.8 KiB  7.9 KiB
  4096-8191    1               104    416 B      416 B    832 B   4.5 KiB  6.1 KiB
  8192-12287   2               104    416 B      416 B    832 B   4.5 KiB  6.1 KiB
  12288-16383  3               138    552 B      552 B  1.1 KiB   5.9 KiB  8.0 KiB""",
    )
