"""Each model under each dimension alone, each pair, and all at once."""

import contextlib
from functools import partial
from itertools import combinations
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_utils import parametrize

from tests import nccl_route
from tests.invariant import InvariantTest, Layout, layouts
from tests.tiny import MAIN, MOE, batch, tiny


def cases(each):
    both = [(f, layout) for layout in each for f in (MOE if "ep" in layout.settings else MAIN)]
    return parametrize("family,layout", both, name_fn=lambda family, layout: f"{family}_{layout}")


ALONE = (
    [Layout(dp=2, zero=zero, microbatches=2) for zero in range(4)]
    + [Layout(tp=2), Layout(tp=2, sequence_parallel=False), Layout(cp=2)]
    + [Layout(pp=2, schedule=schedule) for schedule in ("gpipe", "1f1b", "zb-h1")]
    + [Layout(dp=2, ep=2), Layout(cp=2, ep=2), Layout(tp=2, ep=2)]
)


class TestOneDimension(InvariantTest):
    world_size = 2

    @cases(ALONE)
    def test(self, family, layout):
        self.assert_matches_one_process(tiny(family), layout)

    @cases(ALONE)
    def test_as_under_nccl(self, family, layout):
        with nccl_route.taken():
            self.assert_matches_one_process(tiny(family), layout, [batch(0)])


class TestPairs(InvariantTest):
    world_size = 4

    @cases(
        [Layout(**dict.fromkeys(pair, 2)) for pair in combinations(("dp", "cp", "tp", "pp"), 2)]
        + [Layout(dp=2, ep=2, **{other: 2}) for other in ("cp", "tp", "pp")]
        + [Layout(dp_replicate=2, dp=2), Layout(dp=4, ep=2)]
    )
    def test(self, family, layout):
        with nccl_route.taken() if family in MOE else contextlib.nullcontext():
            self.assert_matches_one_process(tiny(family), layout)


class TestOtherPaths(InvariantTest):
    world_size = 4

    @layouts(
        Layout(tp=2, ep=2),
        Layout(cp=2, pp=2, ep=2, zero=3, context="all-gather"),
        Layout(cp=4, ep=4, ranks_per_node=2, context="ulysses-ring", recompute="selective"),
        Layout(cp=2, tp=2, ep=2, expert_tp=2, recompute="full"),
        Layout(dp_replicate=2, dp=2, ep=2),
        *(Layout(pp=2, ep=2, schedule=name) for name in ("interleaved", "zb-v", "dualpipe", "dualpipe-v")),
    )
    def test_as_under_nccl(self, layout):
        with nccl_route.taken():
            self.assert_matches_one_process(tiny("deepseek_v3"), layout, [batch(0), batch(1)])

    @pytest.mark.long
    def test_traced_blocks(self):
        """Without inductor, which takes minutes for these graphs. A pipeline test has it."""
        layout = Layout(
            tp=2, cp=2, ep=2, compile=True, recompute="selective", schedule="zb-v", microbatches=2
        )
        with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
            self.assert_matches_one_process(
                tiny("mixtral", num_hidden_layers=2), layout, [batch(0), batch(1)]
            )


class TestAllAtOnce(InvariantTest):
    world_size = 16

    @cases(
        [
            Layout(pp=2, dp=2, cp=2, tp=2, ep=2, microbatches=2),
            Layout(
                pp=2, dp=2, cp=2, tp=2, ep=4, microbatches=2, zero=3, schedule="1f1b", recompute="selective"
            ),
        ]
    )
    def test(self, family, layout):
        with nccl_route.taken():
            self.assert_matches_one_process(tiny(family), layout)
