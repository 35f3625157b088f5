"""Data ranks that lend attention heads: who lends to whom, and that no result changes."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.common_utils import parametrize
from transformers import AutoModelForCausalLM, GptOssConfig

from tests.context.stand_ins import cuda_route
from tests.invariant import InvariantTest, Layout, layouts, plain_logits, share
from tests.runtime.test_compiled import traced
from tests.tiny import batch, randomise, tiny
from torch_5d.context import lending
from torch_5d.context.loans import Load, pairs_moved, plan_loans
from torch_5d.core import tile_sizes
from torch_5d.runtime.lending import TRANSFER_PAIRS


def test_the_busiest_rank_lends_to_the_idlest():
    loans = plan_loans([Load(100, pairs, 0) for pairs in (30, 240, 20, 110)], 8)
    assert_expected_inline(
        ", ".join(f"{x.lender} lends {list(x.units)} to {x.helper}" for x in loans),
        """1 lends [5, 6, 7] to 2, 1 lends [3, 4] to 0""",
    )


@pytest.mark.parametrize(
    "loads",
    [
        [Load(100, 50, 0)] * 3,
        [Load(1000, 50, 0), Load(1000, 10, 0)],
        [Load(100, 80, 1000), Load(100, 0, 1000)],
    ],
    ids=["even", "little to gain", "dearer to move"],
)
def test_nothing_is_lent_for_nothing(loads):
    assert plan_loans(loads, 8) == []


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.builds(Load, *(st.integers(0, most) for most in (300, 1000, 100))), min_size=2, max_size=9),
    st.integers(2, 16),
)
def test_loans_part_the_heads_and_shorten_the_layer(loads, units):
    loans = plan_loans(loads, units)
    lenders = {x.lender for x in loans}
    assert not lenders & {x.helper for x in loans}
    for rank in lenders:
        lent = sorted(unit for x in loans if x.lender == rank for unit in x.units)
        assert lent == list(range(lent[0], units)) and lent[0] > 0
    after = [load.total + moved for load, moved in zip(loads, pairs_moved(loans, loads, units), strict=True)]
    assert not loans or max(after) <= 0.97 * max(load.total for load in loads) + 1


def uneven(*periods, length=62):
    """Each row's documents have one length."""
    positions = torch.stack([torch.arange(length) % period for period in periods])
    return {"input_ids": batch(0, len(periods), length)["input_ids"], "position_ids": positions}


class TestLending(InvariantTest):
    world_size = 4

    @contextlib.contextmanager
    def lending(self, expected=True):
        """Moving heads is free, so that short rows are worth it."""
        spy = mock.Mock(wraps=lending.forward)
        with mock.patch.dict(TRANSFER_PAIRS, cpu=0), mock.patch.object(lending, "forward", spy):
            yield
        lent = torch.tensor(sum(bool(call.args[0].tokens.lending.lent) for call in spy.call_args_list))
        dist.all_reduce(lent)
        self.assertEqual(bool(lent), expected)

    def assert_exact(self, model, layout):
        with self.lending():
            self.assert_matches_one_process(model, layout, [uneven(62, 55, 3, 4), uneven(2, 5, 62, 62)])

    @layouts(
        Layout(),
        Layout(cp=2, recompute="selective", microbatches=2),
        Layout(tp=2, recompute="full"),
        Layout(pp=2, schedule="zb-v"),
        Layout(dp_replicate=2, cp=2, context="all-gather"),
        Layout(cp=2, context="ulysses", zero=0),
    )
    def test_exact(self, layout):
        self.assert_exact(tiny("llama"), layout)

    @parametrize("family", ["gemma2", "deepseek_v3"])
    def test_windows_caps_and_latents_on_a_gpus_route(self, family):
        with cuda_route():
            self.assert_exact(tiny(family), Layout(cp=2, ep=2 if family == "deepseek_v3" else 1))

    def test_one_lender_has_several_helpers(self):
        model = tiny("llama", num_attention_heads=8, num_key_value_heads=1, head_dim=8)
        with self.lending():
            self.assert_matches_one_process(model, Layout(), [uneven(2, 62, 3, 2)])

    def test_a_rank_without_rows_helps_with_padded_rows_that_share_a_prefix(self):
        ids = batch(0, 1, 60)["input_ids"].repeat(2, 1)
        ids[1, 50:] = ids[1, 50:].flip(0)
        rows = {"input_ids": ids, "attention_mask": (torch.arange(60) < torch.tensor([[60], [57]])).long()}
        plain = tiny("llama", head_dim=16)
        model = Layout(cp=2).apply(copy.deepcopy(plain))
        with self.lending():
            own = {key: x[: 2 * model.data_rank] for key, x in rows.items()}
            self.assert_step(model, plain, rows, own=own)

    @parametrize("head_size", [4, 16])
    def test_nothing_is_lent_if_one_rank_takes_its_heads_in_groups(self, head_size):
        """Heads of 16 are wider than the hidden state, from which the loans are planned."""
        plain = tiny("gemma2", head_dim=head_size)
        model, rows = Layout(cp=2).apply(copy.deepcopy(plain)), uneven(62, 62, 3)
        sizes = tile_sizes.CPU._replace(early=50 * 16 * head_size, tile=2**9)
        with self.lending(expected=False), mock.patch.object(tile_sizes, "CPU", sizes):
            self.assert_step(model, plain, rows)

    def test_log_probs(self):
        plain, rows = tiny("llama"), uneven(62, 55, 3, 4)
        model = Layout(cp=2).apply(copy.deepcopy(plain))
        with self.lending():
            found = model.log_probs(own := share(rows, model))
        expected = plain_logits(plain, own)[:, :-1].log_softmax(2).gather(2, own["input_ids"][:, 1:, None])
        counted = own["position_ids"][:, 1:] > 0
        self.assertEqual(found[:, 1:][counted], expected[..., 0][counted].detach(), rtol=1e-4, atol=1e-5)

    @parametrize("repack", [False, True])
    def test_the_imbalance_counts_loans_and_rows_as_given_make_none(self, repack):
        with self.lending(expected=repack):
            layout = Layout(repack=repack)
            model = self.assert_matches_one_process(tiny("llama"), layout, [uneven(62, 62, 7, 8)])
        self.assertTrue(model.metrics["imbalance"] < 1.1 if repack else model.metrics["imbalance"] > 1.15)

    @pytest.mark.slow
    def test_sinks(self):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 16, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 37, "sliding_window": 4}
        config = GptOssConfig(**sizes, num_local_experts=2, num_experts_per_tok=1)
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        mask = (torch.arange(62) >= torch.tensor([[0], [55]])).long()
        rows = {"input_ids": batch(0, 2, 62)["input_ids"], "attention_mask": mask}
        with self.lending():
            self.assert_matches_one_process(randomise(model), Layout(cp=2), [rows])

    @pytest.mark.slow
    def test_compiled(self):
        with traced():
            self.assert_exact(tiny("llama"), Layout(cp=2, compile=True, recompute="selective"))
