"""What one rank computes, sends and holds, counted at torch's dispatcher on a fake process group."""

import itertools

import pytest
import torch
from expecttest import assert_expected_inline

from benchmarks.attention import Meter, both_passes, count, fake_group, inputs, ring_formula
from tests.context.reference import packed
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens

GPU = {"device": "meta", "dtype": torch.bfloat16}


@pytest.mark.parametrize(("local", "kind"), [(64, {}), (640, {}), (40960, GPU)])
def test_work_is_even_bytes_are_few_and_memory_is_flat(local, kind):
    peaks = {}
    for size in (2, 4, 8):
        tensors = inputs(local, 2, 1, 8, **kind)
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
    tensors = inputs(local, 8, 2, 128, **GPU)
    meter = count(64, 17, tensors, **options)
    assert meter.pairs > 0
    assert meter.largest <= 2 * tensors[0].nbytes and meter.peak <= 10 * tensors[0].nbytes


@pytest.mark.parametrize("transport", ["all-gather", "ulysses", "ulysses-ring"])
def test_other_transports_run_on_meta_tensors(transport):
    assert count(4, 1, inputs(16, 4, 4, 8, **GPU), transport=transport, ranks_per_node=2).pairs > 0


class Messages(Meter):
    """Keeps the storage of every message alive, as NCCL does while the GPU lags behind the host."""

    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.storages |= {x.untyped_storage() for x in args[0]}
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.parametrize(("transport", "most"), [("ring", 5), ("ulysses", 14), ("ulysses-ring", 7)])
def test_a_host_that_runs_ahead_reserves_no_more_for_messages(transport, most):
    tensors, counts, microbatches = inputs(256, 8, 8, 8, **GPU), [], []
    with fake_group(8, 2) as group, Messages() as meter:
        for documents in (None, None, packed([700, 1348]), packed([100, 1000, 948])):
            microbatches.append(
                Tokens(group, 2048, documents=documents, transport=transport, ranks_per_node=2)
            )
            both_passes(lambda q, k, v: attend(q, k, v, microbatches[-1]), *tensors)
            counts.append(len(meter.storages))
    assert counts[0] == counts[-1] <= most


@pytest.mark.parametrize("size", [2, 8])
def test_only_latents_travel(size):
    q, _, _, grad = inputs(256, 128, 1, 192, **GPU)
    latent, rotary = (torch.empty(1, 1, 256, n, **GPU) for n in (512, 64))
    up = torch.empty(128 * 256, 512, **GPU)
    with fake_group(size, 1) as group, Meter() as meter:
        tokens = Tokens(group, 256 * size)
        both_passes(lambda *x: attend(*x, tokens, causal=False, up=up), q, latent, rotary, grad[..., :128])
    assert meter.sent == ring_formula(size, latent, rotary) and set(meter.kernels) == {"cudnn"}
