"""The process groups that one rank of a large job makes, and connects before the first step."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from torch_5d.core import collectives, groups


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
