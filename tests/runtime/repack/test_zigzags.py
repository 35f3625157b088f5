"""Whatever reads tokens in their natural order finds them when documents have zig-zags of their own."""

import contextlib
import copy
from unittest import mock

import pytest
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests.invariant import Layout, assert_same_gradients, gradients, layouts, plain_logits
from tests.models import zoo
from tests.models.test_auxiliary import Checks, with_mtp
from tests.models.test_recurrent import RecurrentTest, packed
from tests.tiny import tiny
from torch_5d.context import layout as token_layout

ROW = packed([7, 31, 3, 9, 5])
ROW["input_ids"] %= 37


class TestOwnZigzags(Checks, RecurrentTest):
    @contextlib.contextmanager
    def own_zigzags(self):
        """In rows this short, attention is too cheap to be worth them."""
        spy = mock.Mock(wraps=token_layout._zigzags)
        with mock.patch.multiple(token_layout, _TOLERANCE=0, _zigzags=spy):
            yield
        self.assertTrue(spy.called)

    @layouts(Layout(cp=2), Layout(cp=2, context="all-gather"))
    def test_whole_logits(self, layout):
        plain = tiny("llama")
        model = layout.apply(copy.deepcopy(plain))
        with self.own_zigzags():
            found, expected = model(**ROW).logits, plain_logits(plain, ROW)
        self.assertEqual(found, expected, rtol=1e-4, atol=1e-5)
        for logits in (found, expected):
            logits.cumsum(1).square().mean().backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def test_further_tokens(self):
        with self.own_zigzags():
            self.check(with_mtp("llama"), Layout(cp=2), [ROW])

    @pytest.mark.slow
    @parametrize("name", ["qwen3_5_text", "deepseek_v32", "llama4_text"])
    def test_scans_indexers_and_chunks(self, name):
        with self.own_zigzags():
            self.assert_exact(zoo.build(name), Layout(cp=2), ROW)
