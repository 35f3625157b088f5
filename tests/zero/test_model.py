import copy
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests.invariant import (
    InvariantTest,
    Layout,
    Tolerance,
    assert_copies_identical,
    assert_same_gradients,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.tiny import batch, tiny
from torch_5d.zero.gloo_collectives import GatherByMessages, ReduceByMessages


@pytest.mark.slow
class TestZero(InvariantTest):
    world_size = 4

    @parametrize("zero", range(4))
    @parametrize("mesh", [{"dp_replicate": 2}, {"cp": 2}, {"tp": 2}], name_fn=lambda mesh: next(iter(mesh)))
    def test_each_stage(self, zero, mesh):
        model = tiny("mixtral", tie_word_embeddings=True)
        self.assert_matches_one_process(
            model, Layout(zero=zero, microbatches=3, **mesh), [batch(0), batch(1)]
        )

    @parametrize("zero,gathers,reductions", [(0, 0, 0), (1, 1, 1), (2, 1, 3), (3, 6, 3)])
    def test_collectives_of_a_block_in_three_microbatches(self, zero, gathers, reductions):
        def count(layers):
            layout = Layout(zero=zero, microbatches=3, repack=False)  # which might fill fewer
            model = layout.apply(tiny("llama", num_hidden_layers=layers))
            spies = [mock.patch.object(c, "__call__", autospec=True, side_effect=c.__call__) for c in both]
            with spies[0] as gather, spies[1] as reduce:
                model.forward_backward(batch(rows=3))
            return torch.tensor([gather.call_count, reduce.call_count])

        both = GatherByMessages, ReduceByMessages
        self.assertEqual((count(2) - count(1)).tolist(), [gathers, reductions])

    def test_a_profile_has_fsdp2_s_labels(self):
        model = Layout(zero=3).apply(tiny("llama", num_hidden_layers=1))
        model.forward_backward(share(batch(), model))
        with torch.autograd.profiler.profile() as profile:
            model.forward_backward(share(batch(), model))
        labels = {event.name.split()[0] for event in profile.function_events}
        self.assertLessEqual({"FSDP::all_gather", "FSDP::post_backward_reduce"}, labels)

    def test_no_reduce_scatter_finds_another_to_wait_for(self):
        """On a GPU, FSDP2 holds up the compute stream for any that its shared context still has."""
        found, original = [], FSDPParamGroup.post_backward

        def post_backward(group):
            context = vars(group.comm_ctx)
            found.append(bool(context.get("reduce_scatter_states") or context.get("reduce_scatter_state")))
            original(group)

        model = Layout(zero=3, ep=2).apply(tiny("mixtral", num_hidden_layers=2))
        with mock.patch.object(FSDPParamGroup, "post_backward", post_backward):
            model.forward_backward(share(batch(), model))
        self.assertEqual(
            found, [False] * 6
        )  # the head, each block's dense weights and experts, the embedding

    @parametrize("zero,most", [(1, 4), (3, 1)])
    def test_blocks_that_are_whole_at_once(self, zero, most):
        model = tiny("llama", num_hidden_layers=4)
        layers, parts, whole = [layer.mlp.up_proj for layer in model.model.layers], set(), Counter()

        def look(module, _):
            parts.add(module.weight)
            whole[sum(part.untyped_storage().size() > 0 for part in parts)] += 1

        for layer in layers:
            layer.register_forward_pre_hook(look)
        Layout(zero=zero).apply(model).forward_backward(batch())
        self.assertEqual(max(whole), most)
        self.assertEqual([part.untyped_storage().size() for part in parts], [0] * 4)

    @layouts(Layout(), Layout(zero=0), Layout(dp_replicate=2, ep=2), Layout(cp=2, ep=4), Layout(pp=2, ep=2))
    def test_parameters_are_dtensors_of_the_originals(self, layout):
        model = tiny("mixtral", num_local_experts=6)
        whole = copy.deepcopy(dict(model.named_parameters()))
        for name, p in layout.apply(model).named_parameters():
            self.assertIsInstance(p, DTensor)
            self.assertEqual(p.full_tensor(), whole[name], rtol=0, atol=0)

    @parametrize(
        "names", [("tp", "dp_shard"), ("cp", "dp"), ("dp", "pp"), ("dp", "dp_replicate")], name_fn="_".join
    )
    def test_a_mesh_of_the_users_own(self, names):
        model = tiny("mixtral")
        plain = copy.deepcopy(model)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        self.assert_step(t5.parallelize(model, mesh, t5.Plan(ep=2)), plain, batch())

    def test_a_mesh_whose_ranks_run_down_its_first_dimension(self):
        model = tiny("mixtral")
        plain = copy.deepcopy(model)
        mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
        self.assert_step(t5.parallelize(model, mesh, t5.Plan(ep=2)), plain, batch())

    @parametrize("options", [{"foreach": True}, {"fused": True}], name_fn=lambda options: next(iter(options)))
    def test_stock_adamw(self, options):
        model = tiny("mixtral", num_key_value_heads=1)
        plain = copy.deepcopy(model)
        model = Layout(tp=2, ep=2).apply(model)
        optimizers = [torch.optim.AdamW(m.parameters(), lr=1e-2, eps=1e-4, **options) for m in (model, plain)]
        for seed in range(3):
            self.assert_step(model, plain, batch(seed))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=seed == 0)
        assert_copies_identical(model)

    @layouts(
        Layout(), Layout(zero=0, microbatches=2), Layout(tp=2, pp=2), Layout(cp=2, zero=2, microbatches=2)
    )
    @parametrize("reduce_dtype", [torch.float32, torch.bfloat16], name_fn=lambda dtype: str(dtype)[6:])
    def test_mixed_precision(self, layout, reduce_dtype):
        """As near to fp32 as the plain model in bf16 is, also after the weights have changed."""
        model = tiny("qwen3")
        exact, seen = copy.deepcopy(model), set()
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
        model = Layout(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype, **layout.settings).apply(model)
        model.evaluate(batch())
        with torch.no_grad():
            for p in (*model.parameters(), *exact.parameters()):
                p.mul_(0.75)
        rough = copy.deepcopy(exact).bfloat16()
        model.forward_backward(share(batch(), model))
        for plain in (exact, rough):
            plain_loss(plain, batch()).backward()
        ours, theirs = t5.full_state_dict(model, grads=True), gradients(exact)
        noise = max((gradients(rough)[name] - x).norm() / x.norm() for name, x in theirs.items())
        assert_same_gradients(ours, theirs, Tolerance(own=1.5 * noise))
        self.assertEqual(seen, {torch.bfloat16})
        self.assertEqual({x.dtype for x in ours.values()}, {torch.float32})

    def test_fp64(self):
        model = tiny("gpt2").double()
        plain = copy.deepcopy(model)
        model = Layout(tp=2).apply(model)
        model.forward_backward(share(batch(), model))
        plain_loss(plain, batch()).backward()
        assert_same_gradients(
            t5.full_state_dict(model, grads=True), gradients(plain), Tolerance(1e-12, 1e-14)
        )

    def test_16_bit_weights_beside_an_fp32_router(self):
        model = tiny("deepseek_v3").bfloat16()
        for layer in model.model.layers[1:]:
            layer.mlp.gate.float()
        expected = plain_loss(model, batch())
        model = Layout(ep=2, master_dtype=torch.bfloat16).apply(model)
        self.assertEqual(model.forward_backward(share(batch(), model)), expected.float(), rtol=2e-2, atol=0)
        self.assertEqual([p.grad.dtype for p in model.parameters()], [p.dtype for p in model.parameters()])

    def test_ranks_that_built_different_weights_take_the_first_ones(self):
        model = tiny("llama")
        expected = copy.deepcopy(model.state_dict())
        model.model.norm.weight.data[5] += dist.get_rank()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = Layout(dp_replicate=2, tp=2).apply(model)
        self.assertIn("different values for 1 of", str(caught[0].message))
        self.assertEqual(t5.full_state_dict(model), dict(expected), rtol=0, atol=0)

    @layouts(Layout(), Layout(pp=2, tp=2))
    def test_freezing_between_calls(self, layout):
        model = tiny("qwen3")
        plain = copy.deepcopy(model)
        model = layout.apply(model)
        for frozen in ("embed", "layers.0", "norm", "nothing"):
            for one in (model, plain):
                one.zero_grad()
                for name, p in one.named_parameters():
                    p.requires_grad_(frozen not in name)
            self.assert_step(model, plain, batch())
