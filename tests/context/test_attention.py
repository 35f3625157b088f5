"""One rank: every feature, dropout, and the arguments that are refused."""

import functools

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from benchmarks.attention import Meter, fake_group
from tests.context.reference import assert_exact, exact, features, inputs, with_gradients
from torch_5d.context import ring_attention, unshard
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing
from torch_5d.kernels.attention import fused


def test_order():
    def local_positions(length, size, rank, multiple=1):
        with fake_group(size, rank) as group:
            return Tokens(group, length, multiple=multiple).positions

    assert [local_positions(7, 2, rank).tolist() for rank in (0, 1)] == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert local_positions(5, 1, 0).tolist() == [0, 1, 2, 3, 4]
    assert local_positions(5, 1, 0, multiple=3).tolist() == [0, 1, 2, 3, 4, 5]
    assert local_positions(7, 2, 0, multiple=3).tolist() == [0, 1, 2, 9, 10, 11]


@pytest.mark.parametrize("name", features(16))
def test_features(name):
    assert_exact(None, inputs(16), **features(16)[name])
    assert_exact(None, inputs(17, v_size=4), layout={"multiple": 4}, **features(17)[name])
    assert_exact(None, inputs(300, size=4), **features(300)[name])
    assert_exact(None, inputs(300, size=32), **features(300)[name])


@pytest.mark.parametrize("options", [{}, {"window": 900}, {"softcap": 3.0}], ids=str)
def test_a_long_row_in_fp64(options):
    assert_exact(None, inputs(1300, batch=1, heads=1, kv_heads=1, size=4, dtype=torch.float64), **options)


def test_heads_that_are_not_contiguous():
    assert_exact(None, [x.mT.contiguous().mT for x in inputs(16)])


def test_autocast_takes_mixed_dtypes():
    q, k, v, grad = inputs(16)
    for options in ({"window": 5}, {"softcap": 3.0}):
        function = functools.partial(attend, tokens=Tokens(None, 16), **options)
        with torch.autocast("cpu"):
            out, dq, *_ = with_gradients(function, q, k, v.bfloat16(), grad.bfloat16())
        plain = with_gradients(function, *(x.bfloat16() for x in (q, k, v, grad)))
        assert torch.equal(out, plain[0]) and torch.equal(dq, plain[1].float())


def test_one_graph_serves_every_batch():
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True)
    def block(tokens, q, k, v, sinks):
        return attend(q + 0, k, v, tokens, window=5, sinks=sinks) + 0

    q, k, v, grad = inputs(16)
    tensors = [q, k, v, torch.linspace(-1, 1, 4), grad]
    for name in ("causal", "packed", "ids that return", "holes", "tree", "tree, window and spans"):
        mask = {key: x for key, x in features(16)[name].items() if key != "window"}
        tokens = Tokens(None, 16, **mask)
        actual = [x.double() for x in with_gradients(functools.partial(block, tokens), *tensors)]
        torch.testing.assert_close(actual, exact(tensors, window=5, **mask), atol=2e-5, rtol=2e-5)
    assert counter.frame_count == 1


def test_a_compiled_caller_of_the_public_function():
    mask = features(16)["packed"]
    with fake_group(1, 0) as group:
        function = torch.compile(
            lambda q, k, v: ring_attention(q + 0, k, v, group=group, **mask), backend="eager"
        )
        actual = [x.double() for x in with_gradients(function, *inputs(16))]
    torch.testing.assert_close(actual, exact(inputs(16), **mask), atol=2e-5, rtol=2e-5)


def test_a_compiled_checkpoint():
    """As torchtitan runs its blocks."""
    mask = features(16)["packed"]
    layer = functools.partial(attend, tokens=Tokens(None, 16, **mask))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def block(*tensors):
        return checkpoint(lambda q, k, v: layer(q + 0, k, v) + 0, *tensors, use_reentrant=False)

    actual = [x.double() for x in with_gradients(block, *inputs(16))]
    torch.testing.assert_close(actual, exact(inputs(16), **mask), atol=2e-5, rtol=2e-5)


def test_a_short_row_is_replayed_too():
    tokens, saved = Tokens(None, 16), activation_checkpointing.SavedResults()
    with torch.no_grad(), activation_checkpointing.using_saved(saved):
        attend(*inputs(16)[:3], tokens)
    with activation_checkpointing.using_saved(saved), Meter() as meter:
        actual = with_gradients(functools.partial(attend, tokens=tokens), *inputs(16))
    assert meter.events == ["kernel"]  # That of backward.
    torch.testing.assert_close([x.double() for x in actual], exact(inputs(16)), atol=2e-5, rtol=2e-5)


def test_dropout():
    n, tokens, state = 256, Tokens(None, 256), torch.get_rng_state()
    q, k, _, grad = inputs(n, batch=1, heads=2, kv_heads=1, v_size=n, dtype=torch.float64)
    v = torch.eye(n, dtype=torch.float64)[None, None]  # The output is then the weights themselves.
    function = functools.partial(attend, tokens=tokens, causal=False, dropout=0.25, seed=1)
    actual = with_gradients(function, q, k, v, grad)
    kept = actual[0] != 0
    assert abs(kept.double().mean() - 0.75) < 0.01
    assert not torch.equal(kept[:, 0], kept[:, 1]) and not torch.equal(kept[:, :, :128], kept[:, :, 128:])
    expected = with_gradients(
        lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v, q, k, v, grad
    )
    torch.testing.assert_close(actual, expected)
    assert torch.equal(function(q, k, v), actual[0])
    assert not torch.equal(function(q, k, v, seed=2), actual[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_refusals():
    q, k, v, _ = inputs(8)
    ids = torch.zeros(2, 16, dtype=torch.long)
    bad = [
        {"q": q[0]},
        {"k": k[:, :, :4]},
        {"q": q[:, :3]},
        {"v": v.double()},
        {"q": q[:, :, :7], "k": k[:, :, :7], "v": v[:, :, :7]},
        {"length": 17},
        {"window": 0},
        {"softcap": -1.0},
        {"sinks": torch.zeros(2)},
        {"documents": ids.float()},
        {"documents": ids[:, :8], "length": 16},
        {"documents": ids[:, :8]},
        {"transport": "ulises"},
        {"transport": "ulysses-ring"},
    ]
    messages = []
    with fake_group(2, 0) as group, Meter() as meter:
        for change in bad:
            with pytest.raises(ValueError) as error:
                ring_attention(**{"q": q, "k": k, "v": v, "group": group, **change})
            messages.append(str(error.value))
        with pytest.raises(ValueError, match="length=17 does not fit 2 shares of 8"):
            unshard(q, group, 2, 17)
    assert meter.events == []
    assert_expected_inline(
        "\n".join(messages),
        """\
q is [4, 8, 8], k is [2, 2, 8, 8] and v is [2, 2, 8, 8]. Each must be [batch, heads, local length, head size], and not empty.
q is [2, 4, 8, 8], k is [2, 2, 4, 8] and v is [2, 2, 8, 8]. All must agree in batch and length, k and v in heads, and q and k in head size.
2 KV heads do not divide 3 query heads.
q, k and v are torch.float32 on cpu, torch.float32 on cpu, torch.float64 on cpu. Give them one floating-point dtype and one device.
A share in zig-zag order has an even length, and this one has 7. Cut the sequence with torch_5d.context.shard.
length=17 does not fit 2 shares of 8 tokens. Pass the length before sharding, from 1 to 16.
window=0 counts the query itself. Pass an integer from 1 up, or None.
softcap=-1.0 is no bound on a score. Pass a positive number, or None.
sinks is [2]. Pass one logit for each of 4 heads.
documents is torch.float32. Pass integer ids.
documents is [2, 8]. Pass the ids of the whole sequence, unsharded, as [2, 16].
documents is [2, 8]. Pass the ids of the whole sequence, unsharded, as [2, 16].
There is no transport 'ulises'. Did you mean 'ulysses'?
'ulysses-ring' needs ranks_per_node of at least 1, and got None. Pass how many of the group's 2 ranks share a node.""",  # noqa: E501
    )


def test_a_cpus_widened_backward_pass_is_no_less_exact(monkeypatch):
    tensors = inputs(300, dtype=torch.bfloat16, size=32)
    results = []
    for threshold in (fused._WIDE_BELOW, 0):
        monkeypatch.setattr(fused, "_WIDE_BELOW", threshold)
        results.append(with_gradients(lambda *x: attend(*x, Tokens(None, 300)), *tensors)[1:])
    for wide, narrow, true in zip(*results, exact(tensors)[1:], strict=True):
        assert wide.dtype == torch.bfloat16 and (wide - true).norm() < (narrow - true).norm()
