"""A compiled block is one graph, which all blocks of its kind share, and computes what the plain one does."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import torch

from tests.invariant import InvariantTest, Layout, layouts
from tests.tiny import packed, tiny


@contextlib.contextmanager
def traced(backend="aot_eager"):
    """Yields the graphs that are made. A block that runs uncompiled is an error."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with warnings.catch_warnings(), mock.patch.object(torch, "compile", partial(compile, backend=counting)):
        warnings.filterwarnings("error", "compile=True")
        yield graphs


def documents(steps=2):
    """Batches of one shape, whose documents differ in length."""
    batches = [packed(seed, length=12) for seed in range(steps)]
    return [
        one | {"position_ids": (torch.arange(12) % (5 + 2 * i)).expand(4, -1)} if i else one
        for i, one in enumerate(batches)
    ]


class TestCompiled(InvariantTest):
    world_size = 2

    def assert_compiles(self, model, layout, graphs=1, backend="aot_eager"):
        with traced(backend) as made:
            self.assert_matches_one_process(model, Layout(**layout.settings, compile=True), documents())
        self.assertEqual(len(made), graphs)

    @layouts(
        Layout(dp=2, zero=3, microbatches=2, recompute="full"),
        Layout(tp=2),
        Layout(cp=2, recompute="selective"),
        Layout(pp=2, schedule="zb-h1", microbatches=2),
    )
    def test_one_graph(self, layout):
        self.assert_compiles(tiny("llama"), layout)
