"""Models of the user's own: exact, or refused before they train."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, layouts, plain_loss, share
from tests.tiny import batch, packed, padded, tiny
from torch_5d.models.hf import families
from torch_5d.tensor import Column


class HandsOn(plain.Block):
    def forward(self, x, skip, unused, steps, turn):
        x = super().forward(x + 0.1 * steps[..., None] * skip, turn)
        return x, skip.tanh() + x, 2 * unused, steps + 1, turn


class Carries(plain.Net):
    """Blocks hand on a second stream, a tensor that nothing uses, integers and a float table."""

    def body(self, x, turn):
        state = x, x.sin(), x[..., :2] + 1, torch.zeros_like(x[..., 0], dtype=torch.long), turn
        for block in self.blocks:
            state = block(*state)
        return state[0]


class Handwritten(plain.Attention):
    def attend(self, q, k, v):
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        hidden = torch.ones(q.size(2), q.size(2), dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v


class OwnPositions(plain.Attention):
    def attend(self, q, k, v):
        return super().attend(q * torch.arange(q.size(2))[:, None].cos(), k, v)


def attending(attention):
    model = plain.net()
    for block in model.blocks:
        block.attention.__class__ = attention
    return model


class Between(plain.Net):
    def body(self, x, turn):
        for block in self.blocks:
            x = 0.5 * block(x, turn)
        return x


class Backwards(plain.Net):
    def body(self, x, turn):
        for block in reversed(self.blocks):
            x = block(x, turn)
        return x


class DropsBetween(plain.Net):
    def body(self, x, turn):
        for block in self.blocks:
            x = F.dropout(block(x, turn), 0.1, self.training)
        return x


class Borrows(plain.Net):
    def body(self, x, turn):
        return super().body(x, turn * self.blocks[0].gain)


class Checkpoints(plain.Net):
    def body(self, x, turn):
        for block in self.blocks:
            x = checkpoint(block, x, turn, use_reentrant=False)
        return x


class Recomputes(plain.Attention):
    def attend(self, q, k, v):
        return checkpoint(super().attend, q, k, v, use_reentrant=False)


class Softmax(plain.Net):
    def forward(self, ids):
        return super().forward(ids).log_softmax(-1)


class Temperature(plain.Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        return super().forward(ids) / self.temperature


class Positioned(plain.Net):
    def forward(self, ids, position_ids=None):
        places = torch.arange(ids.size(1))[None] if position_ids is None else position_ids
        turn = torch.cos(places[:, None, :, None] * torch.arange(plain.HEAD) / 3)
        x = self.norm(self.body(self.tokens(ids) + self.places(places), turn))
        return 2 * torch.tanh(self.head(x / 4)), None


class TestPlain(InvariantTest):
    world_size = 4

    @layouts(
        Layout(),
        Layout(tp=4),
        Layout(cp=4),
        Layout(pp=4),
        Layout(tp=2),
        Layout(cp=2, recompute="full"),
        Layout(pp=2, zero=3),
        Layout(tp=2, cp=2, recompute="selective"),
        Layout(tp=2, pp=2, sequence_parallel=False),
        Layout(cp=2, pp=2),
    )
    def test_invariant(self, layout):
        self.assert_matches_one_process(plain.net(), layout, spec=plain.spec())

    @layouts(
        Layout(pp=4, stage_layers=[0, 1, 1, 1]),
        Layout(pp=2, cp=2, recompute="full"),
        Layout(pp=2, tp=2, sequence_parallel=False),
    )
    def test_blocks_that_hand_on_several_tensors(self, layout):
        self.assert_matches_one_process(plain.net(Carries, block=HandsOn), layout, spec=plain.spec())

    def test_a_model_that_checkpoints_its_blocks(self):
        self.assert_matches_one_process(plain.net(Checkpoints), Layout(cp=2, pp=2), spec=plain.spec())
        model = tiny("deepseek_v3")
        model.gradient_checkpointing_enable()
        self.assertEqual(self.assert_matches_one_process(model, Layout(cp=2, ep=2)).plan.recompute, "full")

    def test_a_block_that_is_used_twice(self):
        model = plain.net()
        model.blocks[2] = model.blocks[0]
        self.assert_matches_one_process(model, Layout(pp=2, stage_layers=[1, 2], zero=3), spec=plain.spec())

    def test_packed_documents_each_get_their_own_loss(self):
        model, rows = plain.net(Positioned), packed(rows=2, length=12)
        documents = [(ids[None], len(ids) - 1) for i in (0, 1) for ids in rows["input_ids"][i].split(i + 3)]
        losses = [F.cross_entropy(model(ids)[0][0, :-1], ids[0, 1:]) * n for ids, n in documents]
        model = Layout(cp=2).apply(model, spec=plain.spec())
        self.assertEqual(model.evaluate(share(rows, model)), sum(losses) / sum(n for _, n in documents))
        logits, nothing = model(rows["input_ids"])
        self.assertEqual((logits.shape, nothing), ((2, 12, 37), None))

    def test_handwritten_attention(self):
        self.assert_matches_one_process(attending(Handwritten), Layout(tp=2, pp=2), spec=plain.spec())
        model = Layout().apply(attending(Handwritten), spec=plain.spec())
        with self.assertRaisesRegex(ValueError, "Pad on the right"):
            model.forward_backward(padded())
        with self.assertRaisesRegex(ValueError, "takes no position_ids"):
            model.forward_backward(packed())
        with self.assertRaisesRegex(ValueError, "table of positions of 16"):
            model.forward_backward(batch(length=17))

    @parametrize("family", sorted(set(families.FAMILIES)))
    @pytest.mark.slow
    def test_every_family_that_needs_no_spec(self, family):
        ep = 2 if families.spec(tiny(family)).experts else 1
        self.assert_matches_one_process(tiny(family), Layout(tp=2, cp=2, ep=ep), [packed(), padded()])
        self.assert_matches_one_process(tiny(family), Layout(pp=2, ep=ep), [batch()])

    @parametrize("family", ["gemma2", "deepseek_v3", "gpt2"])
    def test_a_transformers_model_with_the_users_spec(self, family):
        model = tiny(family)
        layout = Layout(tp=2, cp=2)
        self.assert_matches_one_process(model, layout, [packed(), padded()], spec=families.spec(model))

    def assert_refused(self, message, model, layout, spec=None):
        """And the model is left as it was."""
        before = plain_loss(copy.deepcopy(model), batch())
        with self.assertRaisesRegex(t5.PlanError, message):
            layout.apply(model, spec=spec or plain.spec())
        self.assertEqual(plain_loss(model, batch()), before)

    def test_blocks_that_the_ring_cannot_follow(self):
        for attention in (Handwritten, OwnPositions):
            self.assert_refused(
                "cp=2 would change the result of blocks.0", attending(attention), Layout(cp=2)
            )

    def test_forwards_that_a_stage_cannot_repeat(self):
        self.assert_refused("Move that computation into a block", plain.net(Between), Layout())
        self.assert_refused("Move that computation into a block", plain.net(DropsBetween).eval(), Layout())
        self.assert_refused("uses blocks.0.gain outside", plain.net(Borrows), Layout())
        self.assert_refused("blocks.0 recomputes its attention", attending(Recomputes), Layout())
        self.assert_refused("calls block 2 out of turn", plain.net(Backwards), Layout())
        self.assert_refused("does more to its logits", plain.net(Softmax), Layout())
        self.assert_refused("uses weights after its blocks", plain.net(Temperature), Layout())
        self.assert_refused("name that as the norm", plain.net(), Layout(), plain.spec(norm=None))

    def test_wrong_tensor_plans(self):
        def changed(**styles):
            plan = plain.spec().tensor_plan | {
                f"blocks.*.{k.replace('_', '.')}": v for k, v in styles.items()
            }
            return plain.spec(tensor_plan={key: style for key, style in plan.items() if style})

        wrong = "the input of blocks.0.attention.out is wrong.*`parts`"
        self.assert_refused(wrong, plain.net(), Layout(tp=2), changed(attention_qkv=ColwiseParallel()))
        self.assert_refused("Region with `attributes`", plain.net(), Layout(tp=2), changed(attention=None))
        self.assert_refused("Did you mean 'mlp'", plain.net(), Layout(tp=2), changed(mpl_0=Column()))
        self.assert_refused("a LayerNorm", plain.net(), Layout(tp=2), changed(norm1=RowwiseParallel()))
        mlp_only = changed(attention=None, attention_qkv=None, attention_out=None)
        self.assert_refused("sequence_parallel=False", plain.net(), Layout(tp=2), mlp_only)
        self.assert_matches_one_process(plain.net(), Layout(tp=2, sequence_parallel=False), spec=mlp_only)

    def test_no_spec_or_a_wrong_one(self):
        with self.assertRaisesRegex(t5.PlanError, r"no spec for Net. Describe it with register\(Net"):
            Layout().apply(plain.net())
        misspelt = dataclasses.replace(plain.spec(), blocks="block")
        self.assert_refused("there is no 'block'. Did you mean 'blocks'", plain.net(), Layout(), misspelt)

    def test_a_model_is_consumed(self):
        model = tiny("llama")
        for again in (Layout().apply(model), model):
            with self.assertRaisesRegex(t5.PlanError, "already parallel"):
                Layout().apply(again)
