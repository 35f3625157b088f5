import copy

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.common_utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, layouts, plain_loss
from tests.tiny import MAIN, batch, tiny


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.numel())
        return result


class TestTensor(InvariantTest):
    world_size = 4

    @layouts(Layout(tp=2), Layout(tp=4), Layout(tp=2, pp=2), Layout(tp=4, sequence_parallel=False))
    def test_odd_vocabulary(self, layout):
        batches = [batch(seed, vocabulary=11) for seed in range(2)]
        self.assertIn(10, batches[0]["labels"])
        self.assert_matches_one_process(tiny("qwen3", vocab_size=11, pad_token_id=7), layout, batches)

    def test_vocabulary_that_chunks_would_leave_a_rank_without(self):
        self.assert_matches_one_process(tiny("llama", vocab_size=5), Layout(tp=4), [batch(vocabulary=5)])

    @parametrize("heads", [(9, 3), (4, 1), (6, 2), (5, 5), (7, 1)], name_fn=lambda h: f"{h[0]}_{h[1]}")
    @layouts(Layout(tp=2), Layout(tp=4), Layout(tp=2, zero=0, sequence_parallel=False))
    def test_heads_that_do_not_divide(self, heads, layout):
        sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 4}
        model = tiny("qwen3", intermediate_size=5, attention_bias=True, **sizes)
        self.assert_matches_one_process(model, layout, [batch(0), batch(1)])

    @layouts(Layout(tp=2), Layout(tp=4))
    def test_fused_projections(self, layout):
        self.assert_matches_one_process(
            tiny("gpt2", num_attention_heads=5, hidden_size=20, n_inner=7), layout
        )
        self.assert_matches_one_process(tiny("phi3", num_key_value_heads=1, intermediate_size=7), layout)

    @parametrize("length", [1, 2, 5])
    def test_rows_shorter_than_the_ranks(self, length):
        self.assert_matches_one_process(tiny("gpt2"), Layout(tp=4), [batch(length=length)])

    def test_a_dtensor_holds_every_number_once(self):
        model = tiny("gpt2", num_attention_heads=5, hidden_size=20)
        whole = copy.deepcopy(dict(model.named_parameters()))
        for name, p in Layout(tp=2).apply(model).named_parameters():
            values = p.full_tensor().flatten()
            self.assertEqual(values[values != 0].sort().values, whole[name].flatten().sort().values)

    def test_whole_logits_never_exist(self):
        rows = batch(rows=2, length=2048, vocabulary=4000)
        model = Layout(tp=4).apply(tiny("llama", vocab_size=4000, num_hidden_layers=1))
        with Largest() as largest:
            model.forward_backward({"input_ids": rows["input_ids"]})
        self.assertLessEqual(largest.numel, 2**20)  # of 16 million

    def test_more_ranks_than_heads(self):
        with self.assertRaisesRegex(t5.PlanError, "tp=4 is more than the model's 2 heads. Use tp=2 or less"):
            Layout(tp=4).apply(tiny("llama", num_attention_heads=2))

    def assert_same_updates(self, model, reference, loss=plain_loss, length=11):
        """Parameters may be reordered, so their gradients are judged by the losses after SGD steps."""
        for seed in range(3):
            rows = batch(seed, length=length)
            losses = [loss(model, rows), plain_loss(reference, rows)]
            self.assertEqual(*losses, rtol=1e-5, atol=0)
            torch.autograd.backward(losses)
            for name, p in model.named_parameters():
                ours = p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
                ours, theirs = (x.flatten().unique() for x in (ours, reference.get_parameter(name).grad))
                self.assertEqual(ours.abs().max(), theirs.abs().max(), rtol=1e-4, atol=1e-7, msg=name)
            for one in (model, reference):
                torch.optim.SGD(one.parameters(), lr=0.1, foreach=False).step()
                one.zero_grad()

    @parametrize("family", [*MAIN, "phi3"])
    def test_sharding_plan_under_upstreams_entry_point(self, family):
        model = tiny(family)
        reference = copy.deepcopy(model)
        parallelize_module(model, t5.init_mesh(tp=4)["tp"], t5.sharding_plan(model))
        self.assertIsInstance(model.lm_head.weight, DTensor)
        self.assert_same_updates(model, reference)

    @parametrize("family", [*MAIN, "gemma2", "granite"])
    def test_sharding_plan_with_sequence_parallelism_and_the_fused_loss(self, family):
        model, seen = tiny(family), set()
        reference = copy.deepcopy(model)
        plan = t5.sharding_plan(model, sequence_parallel=True, fused_loss=True)
        parallelize_module(model, t5.init_mesh(tp=4)["tp"], plan)
        (middle,) = (x for name, x in model.named_modules() if name.endswith(("layers.1", "h.1")))
        middle.register_forward_pre_hook(lambda _, args: seen.add(args[0].size(1)))
        self.assert_same_updates(model, reference, lambda one, rows: one(**rows).loss, length=12)
        self.assertEqual(seen, {3})
        rows = batch(length=12)
        self.assertIsNone(model(**rows).logits)
        self.assertEqual(*(one(rows["input_ids"]).logits for one in (model, reference)), rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            self.assertEqual(*(one(**rows, num_items_in_batch=7).loss for one in (model, reference)))

    def test_sharding_plan_with_a_head_in_its_own_fsdp_unit_never_makes_whole_logits(self):
        model, mesh = tiny("llama", vocab_size=4000, num_hidden_layers=1), t5.init_mesh(tp=2)
        reference = copy.deepcopy(model)
        parallelize_module(
            model, mesh["tp"], t5.sharding_plan(model, sequence_parallel=True, fused_loss=True)
        )
        for module in (model.model.layers[0].input_layernorm, model.lm_head, model):
            fully_shard(module, mesh=mesh["dp"])
        self.assert_same_updates(model, reference, lambda one, rows: one(**rows).loss, length=12)
        ids = batch(rows=2, length=1024, vocabulary=4000)["input_ids"]
        with Largest() as largest:
            model(ids, labels=ids).loss.backward()
        self.assertLessEqual(largest.numel, 2**20)  # of 8 million

    def test_what_sharding_plans_options_refuse(self):
        model, rows = tiny("mixtral"), batch(length=12)
        plan = t5.sharding_plan(model, sequence_parallel=True, fused_loss=True)
        parallelize_module(model, t5.init_mesh(tp=4)["tp"], plan)
        with self.assertRaisesRegex(ValueError, "cannot split 11 tokens. Pad the rows to a multiple of 4"):
            model(**batch())
        with self.assertRaisesRegex(ValueError, "balance loss. Set output_router_logits=False"):
            model(**rows, output_router_logits=True)
        with self.assertRaisesRegex(ValueError, "outside the vocabulary of 37"):
            model(rows["input_ids"], labels=rows["input_ids"] + 37)

    def test_sharding_plan_of_a_registered_model_under_fsdp(self):
        class Mine(plain.Net):
            pass

        t5.register(Mine, plain.spec())
        model, mesh = plain.net(Mine), t5.init_mesh(tp=2)
        for block in model.blocks:
            block.gain = torch.nn.Parameter(block.gain[None])  # FSDP2 takes no scalars.
        reference = copy.deepcopy(model)
        parallelize_module(model, mesh["tp"], t5.sharding_plan(model))
        self.assert_same_updates(fully_shard(model, mesh=mesh["dp"]), reference)
