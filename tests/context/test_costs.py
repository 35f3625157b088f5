"""What one rank computes, sends and holds, counted at torch's dispatcher on a fake process group."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from expecttest import assert_expected_inline
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.attention import count, inputs, ring_formula
from tests.context.reference import packed


@pytest.mark.parametrize(("local", "mode"), [(64, nullcontext), (640, nullcontext), (40960, FakeTensorMode)])
def test_work_is_even_bytes_are_few_and_memory_is_flat(local, mode):
    peaks = {}
    for size in (2, 4, 8):
        with mode():
            tensors = inputs(local, 2, 1, 8)
            meters = [count(size, rank, tensors) for rank in range(size)]
        assert 0 < max(m.pairs for m in meters) <= 1.02 * min(m.pairs for m in meters)
        assert 0 < max(m.sent for m in meters) <= ring_formula(size, *tensors[1:3])
        peaks[size] = max(m.peak for m in meters)
    assert 0 < peaks[8] <= peaks[4]


def test_unmasked_bytes_are_the_formula():
    tensors = inputs(16, 4, 1, 8, dtype=torch.bfloat16)
    assert count(4, 1, tensors, causal=False).sent == ring_formula(4, *tensors[1:3])


def test_hidden_blocks_are_neither_computed_nor_sent():
    tensors = inputs(32, 2, 1, 8)
    token = (tensors[1].nbytes + tensors[2].nbytes) // 32
    apart = count(4, 1, tensors, documents=packed([16] * 8))
    assert (apart.sent, apart.pairs) == (0, 2 * 2 * 16 * 16)
    # Each of two chunks lends 3 keys in both passes, and returns the gradients of the 3 that it borrowed.
    narrow = count(4, 1, tensors, window=4)
    assert (narrow.sent, narrow.pairs) == (2 * 3 * 3 * token, 2 * 2 * (16 * 16 + 3 * 3))
    padded = count(4, 3, tensors, documents=packed([16, -112]))
    assert (padded.sent, padded.pairs) == (0, 0)


def test_a_block_is_sent_a_turn_before_its_use():
    events = count(3, 1, inputs(16, 1, 1, 8), causal=False).events
    timeline = " ".join(f"{name}*{len(list(run))}" for name, run in itertools.groupby(events))
    assert_expected_inline(
        timeline,
        """send*1 kernel*4 send*1 kernel*8 send*1 kernel*2 send*1 kernel*4 send*1 kernel*4 send*1 kernel*2""",
    )


def test_latent_heads_run_on_the_fused_kernel():
    q, k, v, grad = inputs(16, 2, 2, 12)
    assert count(2, 0, [q, k, v[..., :8], grad[..., :8]]).pairs == count(2, 0, [q, k, v, grad]).pairs > 0


@pytest.mark.parametrize("options", [{}, {"window": 4096}], ids=str)
def test_a_million_tokens(options):
    local = 2**20 // 64
    with FakeTensorMode():
        tensors = inputs(local, 8, 2, 128, dtype=torch.bfloat16)
        meter = count(64, 17, tensors, **options)
    assert meter.pairs > 0
    assert meter.largest <= 2 * tensors[0].nbytes and meter.peak <= 10 * tensors[0].nbytes


@pytest.mark.parametrize("transport", ["all-gather", "ulysses", "ulysses-ring"])
def test_other_transports_run_on_fake_tensors(transport):
    with FakeTensorMode():
        meter = count(4, 1, inputs(16, 4, 4, 8), transport=transport, ranks_per_node=2)
    assert meter.pairs > 0
