"""The process groups that one rank of a large job makes, and connects before the first step."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from torch_5d.core.comm import collectives, groups


@pytest.fixture
def rank_of_512():
    dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=512)
    yield
    dist.destroy_process_group()


def test_a_dimension_of_one_rank_costs_one_group(rank_of_512):
    c10d = dist.distributed_c10d
    with mock.patch.object(c10d, "_new_group_with_tag", wraps=c10d._new_group_with_tag) as made:
        mesh = t5.init_mesh(pp=8, dp=8, tp=8, device="cpu")
    assert made.call_count == 3 * 64 + 1
    assert dist.get_process_group_ranks(mesh.get_group("cp")) == [77]


@pytest.mark.parametrize(
    ("backends", "splits"), [("cuda:nccl", 1), ("cpu:gloo,cuda:nccl", 0), ("cpu:gloo,cuda:gloo", 0)]
)
def test_only_nccl_splits_a_world_that_has_a_device(rank_of_512, backends, splits):
    bound = mock.Mock(bound_device_id=torch.device("cuda", 0), _device_types=[])
    with (
        mock.patch.object(groups, "world", return_value=bound),
        mock.patch.object(dist, "get_backend_config", return_value=backends),
        mock.patch.object(dist, "split_group", return_value=dist.group.WORLD) as split,
    ):
        groups.line("stage", torch.arange(512).view(2, 256), 1)
    assert split.call_count == splits


def test_each_kind_of_call_is_made_once_in_advance(rank_of_512):
    mesh, calls = t5.init_mesh(pp=8, cp=8, tp=8, device="cpu"), []

    def logged(name):
        real = getattr(collectives, name)
        return lambda *args: calls.append(f"{args[-1].group_desc} {name}") or real(*args)

    calling = {name: logged(name) for name in ("all_reduce", "all_gather", "all_to_all", "exchange")}
    with mock.patch.multiple(collectives, by_messages=lambda *_: False, **calling):
        for name in ("pp", "dp", "cp", "tp", "tp"):
            groups.connect(mesh.get_group(name), torch.device("cpu"))
    assert_expected_inline(
        "\n".join(calls),
        """\
pp all_reduce
pp all_gather
pp exchange
cp all_reduce
cp all_gather
cp all_to_all
tp all_reduce
tp all_gather""",
    )
