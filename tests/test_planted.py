"""The comparison with one process fails when we plant a fault, so its passing means something."""

from unittest import mock

import torch
from torch.testing._internal.common_utils import parametrize

from tests.invariant import InvariantTest, Layout, assert_copies_identical
from tests.tiny import tiny
from torch_5d.core.comm import collectives
from torch_5d.core.shard_spec import ShardLayout as Map
from torch_5d.expert import grouped
from torch_5d.tensor.loss import Head
from torch_5d.zero import grad_norm, replica_sums
from torch_5d.zero.weight import Weight


def scaled(owner, name, factor):
    right = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: right(*args, **kwargs).mul_(factor))


def own_part(x, dim, group):
    return x.chunk(group.size(), dim)[group.rank()].contiguous()


EVERY_COPY = property(lambda weight: weight.layout.pieces)
FAULTS = {
    "a_scale_off_by_a_thousandth": (Layout(dp=2), lambda: scaled(Head, "_backward", 1.001)),
    "expert_gradients_times_ep": (Layout(dp=2, ep=2), lambda: scaled(grouped, "_weight_gradient", 2)),
    "no_sum_over_replicas": (Layout(dp=2, zero=0), lambda: mock.patch.object(replica_sums, "ReplicaSum")),
    "no_sum_over_tensor_ranks": (
        Layout(tp=2),
        lambda: mock.patch.object(replica_sums, "sum_over_tensor_ranks"),
    ),
    "no_sum_of_activations": (
        Layout(tp=2),
        lambda: mock.patch.object(collectives, "reduce_scatter", own_part),
    ),
    "no_gradient_from_a_shadow": (
        Layout(pp=2),
        lambda: mock.patch.object(replica_sums, "return_shadow_gradients"),
    ),
    "a_stale_shadow": (Layout(pp=2), lambda: mock.patch.object(replica_sums, "refresh_shadows")),
    "shards_in_the_wrong_order": (Layout(dp=2), lambda: mock.patch.object(Map, "_window", first_window)),
}


def first_window(layout, dim):
    size = layout.padded_shape[dim]
    return range(size // layout.shards if dim == layout.shard_dim else size)


class TestPlantedFaults(InvariantTest):
    @parametrize("fault", list(FAULTS))
    def test_found(self, fault):
        layout, plant = FAULTS[fault]
        with plant(), self.assertRaisesRegex(AssertionError, "The gradient of .* is off"):
            self.assert_matches_one_process(tiny("mixtral", tie_word_embeddings=True), layout)

    def test_copies_counted_twice_in_the_norm(self):
        def twice(store, max_norm):
            with mock.patch.object(Weight, "canonical_pieces", EVERY_COPY):
                return grad_norm.clip_(store, max_norm)

        with mock.patch("torch_5d.model.clip_", twice), self.assertRaisesRegex(AssertionError, "not close"):
            self.assert_matches_one_process(tiny("llama"), Layout(tp=2))

    def test_copies_that_differ_in_one_bit(self):
        model = Layout(tp=2).apply(tiny("llama"))
        model.model.norm.weight.to_local().detach().view(torch.int32)[0] += self.rank
        with self.assertRaisesRegex(AssertionError, "Copies of model.norm.weight differ"):
            assert_copies_identical(model)
