"""Every transport against one process, on real ranks."""

import contextlib
import functools
import itertools
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.attention import Meter
from tests.context.reference import (
    assert_exact,
    attention,
    exact,
    features,
    inputs,
    local,
    packed,
    with_gradients,
)
from tests.context.stand_ins import cuda_route
from tests.ranks import RanksTest
from torch_5d.context import ring_attention, shard, unshard
from torch_5d.context.attention import attend
from torch_5d.context.costs import TokenCosts
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing
from torch_5d.kernels.attention import fused

TRANSPORTS = [
    {"transport": "ring"},
    {"transport": "all-gather"},
    {"transport": "ulysses"},
    {"transport": "ulysses-ring", "ranks_per_node": 2},
]


@functools.cache
def my_group(size):
    """The world is cut into groups of `size`. The lowest ranks, which are left over, form a smaller one."""
    spare = dist.get_world_size() % size
    ranks = [list(range(i, i + size)) for i in range(spare, dist.get_world_size(), size)]
    return dist.new_subgroups_by_enumeration([*ranks, list(range(spare))] if spare else ranks)[0]


def whole_attention(group, tensors, **options):
    """The output and gradients, as a user of the public functions gets them."""
    length = tensors[0].shape[2]

    def function(*qkv):
        out = ring_attention(*(shard(x, group, 2) for x in qkv), group=group, length=length, **options)
        return unshard(out, group, 2, length)

    return with_gradients(function, *tensors)


class TestOnEightRanks(RanksTest):
    world_size = 8

    def assert_same(self, actual, expected, tolerance=2e-5):
        self.assertEqual([x.double() for x in actual], expected, atol=tolerance, rtol=tolerance)

    def test_every_feature_on_the_ring(self):
        for size in (2, 3, 4, 8):
            for options in features(37).values():
                assert_exact(my_group(size), inputs(37, v_size=6), **options)

    def test_every_feature_on_the_other_transports(self):
        for layout, size in zip(TRANSPORTS[1:], (3, 3, 8), strict=True):
            for options in features(37).values():
                assert_exact(my_group(size), inputs(37, v_size=12), layout=layout, **options)

    def test_a_zigzag_for_each_document(self):
        named, group = features(48), my_group(4)
        for layout, route in itertools.product(TRANSPORTS, (contextlib.nullcontext, cuda_route)):
            layout = layout | {"costs": TokenCosts(0)}
            for name in [("packed", "tree, window and spans"), ("all", "tree")][self.rank // 4]:
                with route():
                    assert_exact(group, inputs(48, v_size=16), layout=layout, **named[name])
        documents = named["packed"]["documents"]
        own, plain = (Tokens(group, 48, documents=documents, costs=x) for x in (TokenCosts(0), None))
        self.assertNotEqual(own.layout.held, plain.layout.held)

    def test_a_gpus_route(self):
        """Each group of ranks takes other features."""
        named = features(40)
        cases = [*named.values(), named["packed"] | {"softcap": 2.0}, named["sinks"] | {"window": 9}]
        with cuda_route() as ran:
            for layout, size in zip([TRANSPORTS[0], *TRANSPORTS], (2, 4, 2, 2, 4), strict=True):
                for options in cases[self.rank // size :: 8 // size]:
                    assert_exact(my_group(size), inputs(40, v_size=16), layout=layout, **options)
            assert_exact(my_group(4), inputs(32))
            assert_exact(my_group(4), inputs(32), softcap=2.0)
        self.assertEqual({name.split("_")[0] for name in ran}, {"flash", "cudnn", "flex"})

    def test_latents(self):
        generator, documents = torch.Generator().manual_seed(0), packed([9, 1, 14], [-4, 18, -2])
        q, _, _, grad = inputs(24, size=16, v_size=8, dtype=torch.float64)
        shapes = (2, 1, 24, 5), (2, 1, 24, 4), (4 * (12 + 8), 5)
        latent, rotary, up = (torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes)

        def whole(q, latent, rotary, up):
            both = (latent[:, 0] @ up.T).unflatten(2, (4, -1)).transpose(1, 2)
            k = torch.cat([both[..., :12], rotary.expand(-1, 4, -1, -1)], 3)
            return attention(q, k, both[..., 12:], documents=documents)

        *expected, d_up = with_gradients(whole, q, latent, rotary, up, grad)
        for layout, route in itertools.product(TRANSPORTS, (contextlib.nullcontext, cuda_route)):
            tokens = Tokens(my_group(4), 24, documents=documents, **layout)
            *shares, own_grad = (local(x, tokens) for x in (q, latent, rotary, grad))
            with route():
                ours = with_gradients(lambda *x, t=tokens: attend(*x[:3], t, up=x[3]), *shares, up, own_grad)
            dist.all_reduce(ours[-1], group=tokens.group)
            self.assert_same(ours, [*(local(x, tokens) for x in expected), d_up], 1e-10)

    def test_blocks_of_many_tiles(self):
        # Each pair of ranks takes another feature.
        name = ["causal", "packed", "holes", "all"][self.rank // 2]
        for layout in TRANSPORTS[:2]:
            tensors = inputs(701, heads=4, kv_heads=1, size=4)
            assert_exact(my_group(2), tensors, layout=layout, **features(701)[name])

    def test_fewer_tokens_than_ranks_and_a_multiple(self):
        for layout in TRANSPORTS:
            assert_exact(my_group(4), inputs(1), layout=layout)
            assert_exact(my_group(4), inputs(11), layout={**layout, "multiple": 3})

    def test_heads_that_the_ranks_do_not_divide(self):
        for heads, kv_heads in ((9, 3), (5, 5), (1, 1), (6, 1)):
            tensors, sinks = inputs(19, heads=heads, kv_heads=kv_heads), torch.linspace(-1, 1, heads)
            for layout in TRANSPORTS[2:]:
                assert_exact(my_group(4), tensors, layout=layout, sinks=sinks)

    def test_every_rank_gets_the_whole_gradients(self):
        documents = packed([9, 1, 11], [-4, 15, -2])
        for size in (1, 3):
            for options in ({}, {"documents": documents, "window": 6, "scale": 0.5}):
                tensors = [x.contiguous() for x in inputs(21)]
                self.assert_same(
                    whole_attention(my_group(size), tensors, **options), exact(tensors, **options)
                )

    def test_shard_and_unshard(self):
        group, ids = my_group(2), torch.arange(1, 8)
        self.assertEqual(shard(ids, group, -1).tolist(), [[1, 2, 7, 0], [3, 4, 5, 6]][group.rank()])
        self.assertEqual(unshard(shard(ids, group, 0), group, -1, 7), ids)
        self.assertEqual(unshard(shard(ids, group, 0), group, 0).tolist(), [1, 2, 3, 4, 5, 6, 7, 0])

    def test_a_document_does_not_move_with_the_one_before(self):
        tensors, documents = inputs(16, batch=1), packed([6, 10])
        before = whole_attention(my_group(2), tensors, documents=documents)[0]
        for x in tensors[:3]:
            x[:, :, 5] += 1
        after = whole_attention(my_group(2), tensors, documents=documents)[0]
        self.assertTrue(torch.equal(before[:, :, 6:], after[:, :, 6:]))
        self.assertFalse(torch.equal(before[:, :, 5], after[:, :, 5]))

    def test_blocks_whose_scores_are_far_apart(self):
        for high in (slice(0, 4), slice(4, 12)):
            for shift in (200.0, -200.0):
                q, k, v, grad = inputs(16)
                q[..., 0], k[..., 0] = 1.0, 0.0
                k[:, :, high, 0] = shift
                for options in ({}, {"documents": packed([-4, 12], [4, -8, 4])}):
                    actual = whole_attention(my_group(2), [q, k, v, grad], scale=1.0, **options)
                    expected = exact([q, k, v, grad], scale=1.0, **options)
                    # This column of dq is 200 times a sum that cancels, so it is all rounding.
                    self.assertTrue(actual[1].isfinite().all())
                    actual[1], expected[1] = actual[1][..., 1:], expected[1][..., 1:]
                    self.assert_same(actual, expected, 1e-4)

    @mock.patch.object(fused, "_WIDE_BELOW", 0)  # With 16-bit kernels throughout, as on a GPU.
    def test_bf16_error_does_not_grow_with_the_ring(self):
        single = my_group(1)
        for length in (128, 1024):
            tensors = inputs(length, batch=1, heads=2, kv_heads=1, size=32, dtype=torch.bfloat16)
            results = [whole_attention(my_group(size), tensors) for size in (2, 4, 8)]
            results += [whole_attention(my_group(8), tensors, **layout) for layout in TRANSPORTS[1:]]
            if self.rank == 0:
                truth, alone = exact(tensors), whole_attention(single, tensors)
                for result in results:
                    for x, one, true in zip(result, alone, truth, strict=True):
                        self.assertEqual(x.dtype, torch.bfloat16)
                        self.assertLess((x - true).norm(), 1.5 * (one - true).norm())

    def test_a_replay_neither_computes_nor_sends(self):
        for layout in TRANSPORTS:
            tokens = Tokens(my_group(4), 24, **layout)
            tensors, saved = [local(x, tokens) for x in inputs(24)], activation_checkpointing.SavedResults()
            with torch.no_grad(), activation_checkpointing.using_saved(saved):
                attend(*tensors[:3], tokens)
            leaves = [x.detach().requires_grad_() for x in tensors[:3]]
            with activation_checkpointing.using_saved(saved), Meter() as meter:
                out = attend(*leaves, tokens)
            self.assertEqual(meter.events, [])
            actual = [out, *torch.autograd.grad(out, leaves, tensors[3])]
            self.assert_same(actual, [local(x, tokens) for x in exact(inputs(24))])

    def test_backward_drops_what_forward_dropped(self):
        for layout in TRANSPORTS:
            tokens = Tokens(my_group(4), 24, **layout)
            q, k, v, grad = (local(x, tokens) for x in inputs(24, dtype=torch.float64))
            function = functools.partial(attend, tokens=tokens, dropout=0.5, seed=self.rank)
            out, _, _, dv = with_gradients(function, q, k, v, grad)
            # The output is linear in v, so these agree only if both passes use one mask.
            gap = (out * grad).sum() - (dv * v).sum()
            dist.all_reduce(gap, group=tokens.group)
            self.assertLess(gap.abs(), 1e-10)
