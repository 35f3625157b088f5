"""Faults of the kinds that trainers have had, to plant in the library."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch

from torch_5d.core.comm import collectives
from torch_5d.core.shard_spec import ShardLayout as Map
from torch_5d.runtime import agreement, microbatch
from torch_5d.runtime.stage import Stage
from torch_5d.zero import replica_sums
from torch_5d.zero.weight import Weight


@dataclass
class Fault:
    layout: dict
    plant: Callable
    causes: list[str]
    parameter: str | None = None  # the first that differs, where the fault says which


def after(owner, name, change):
    """`change(result, *arguments)` gives the result in its place."""
    right = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *a, **k: change(right(*a, **k), *a))


def replaced(owner, name, *new):
    return lambda: mock.patch.object(owner, name, *new)


def own_part(x, dim, group):
    return x.chunk(group.size(), dim)[group.rank()].contiguous()


def first_window(layout, dim):
    size = layout.padded_shape[dim]
    return range(size // layout.shards if dim == layout.shard_dim else size)


def expert_gradients_times_ep(_, weight):
    if weight.parameter is not None and ".experts." in weight.name:
        weight.parameter.grad *= weight.domain.cuts[0].size


def labels_lost_at_the_seams(counted, micro):
    return counted[torch.cat([micro.places.diff() == 1, torch.tensor([False])])[counted.place]]


def documents_forgotten_under_cp(group, length, **options):
    return TOKENS(group, length, **options | ({"documents": None} if group else {}))


def last_w_dropped(stage, microbatch):
    if microbatch == len(stage.context.micros) - 1 and stage.program.axes.pp.size > 1:
        for _, queue in stage.deferred[microbatch]:
            queue.clear()
    WEIGHTS(stage, microbatch)


def earlier_calls_decay(weight):
    if weight.parameter is not None and weight.parameter.grad is not None and len(weight.holders) > 1:
        weight.parameter.grad /= 2
    DELIVER(weight)


def mean_of_means(agreed, given, *_):
    counted = sum(int((rows.targets != -100).sum()) for rows in given.parts)
    agreed.tokens = counted * torch.distributed.get_world_size()
    return agreed


TOKENS, WEIGHTS, COUNTED = microbatch.Tokens, Stage.weights, microbatch.Microbatch.counted.func
DELIVER = Weight.deliver
EVERY_COPY = property(lambda weight: weight.layout.pieces if weight.parameter is not None else [])
FAULTS = {
    "no_sum_over_replicas": Fault(
        {"dp_replicate": 2}, replaced(replica_sums, "ReplicaSum"), ["dp_replicate=2"]
    ),
    "shards_in_the_wrong_order": Fault({"dp": 2}, replaced(Map, "_window", first_window), ["dp=2"]),
    "each_rank_takes_its_own_mean": Fault({"dp": 2}, after(agreement, "agree", mean_of_means), ["dp=2"]),
    "no_sum_over_tensor_ranks": Fault(
        {"tp": 2}, replaced(replica_sums, "sum_over_tensor_ranks"), ["tp=2"], "model.norm.weight"
    ),
    "no_sum_of_activations": Fault({"tp": 2}, replaced(collectives, "reduce_scatter", own_part), ["tp=2"]),
    "copies_counted_twice": Fault({"tp": 2}, replaced(Weight, "canonical_pieces", EVERY_COPY), ["tp=2"]),
    "labels_lost_at_the_seams": Fault(
        {"cp": 2},
        replaced(
            microbatch.Microbatch, "counted", property(lambda m: labels_lost_at_the_seams(COUNTED(m), m))
        ),
        ["cp=2"],
    ),
    "documents_see_each_other": Fault(
        {"cp": 2}, replaced(microbatch, "Tokens", documents_forgotten_under_cp), ["cp=2"]
    ),
    "expert_gradients_times_ep": Fault(
        {"dp": 2, "ep": 2},
        after(Weight, "deliver", expert_gradients_times_ep),
        ["ep=2"],
        "model.layers.1.mlp.experts.down_proj",
    ),
    "no_gradient_from_a_shadow": Fault(
        {"pp": 2}, replaced(replica_sums, "return_shadow_gradients"), ["pp=2"], "model.embed_tokens.weight"
    ),
    "earlier_calls_decay": Fault({"pp": 2}, replaced(Weight, "deliver", earlier_calls_decay), ["pp=2"]),
    "a_stale_shadow": Fault({"pp": 2}, replaced(replica_sums, "refresh_shadows"), ["pp=2"]),
    "the_last_w_is_dropped": Fault(
        {"pp": 2, "microbatches": 2}, replaced(Stage, "weights", last_w_dropped), ["pp=2"]
    ),
}
