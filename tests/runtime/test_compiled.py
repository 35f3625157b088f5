"""A compiled block is one graph, which blocks of a kind share, and computes what the plain one does."""

import contextlib
import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import plain
from tests.core import test_float8
from tests.invariant import InvariantTest, Layout, assert_same_gradients, layouts, plain_loss, share
from tests.models import zoo
from tests.models.test_adapters import adapted
from tests.tiny import batch, packed, tiny
from tests.train import tiny as recipes
from torch_5d.core.gradients import Accumulator
from torch_5d.runtime.compiled import CompiledBlock
from torch_5d.runtime.stage import Stage
from torch_5d.train import loop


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


SHAPES = 2  # of `documents` under tp: one batch is repacked into a row, and the other runs as given


def documents():
    """Two batches of one shape, whose documents differ in length."""
    other = {"position_ids": (torch.arange(12) % 7).expand(4, -1)}
    return [packed(0, length=12), packed(1, length=12) | other]


def compiled(layout):
    return Layout(**layout.settings, compile=True)


class CompiledTest(InvariantTest):
    world_size = 2

    def assert_compiles(self, model, layout, batches=None, graphs=1, backend="aot_eager", **options):
        with traced(backend) as made:
            self.assert_matches_one_process(model, compiled(layout), batches or documents(), **options)
        self.assertEqual(len(made), graphs)

    def gradients(self, model, layout):
        parallel = layout.apply(copy.deepcopy(model))
        parallel.forward_backward(share(batch(), parallel))
        return t5.full_state_dict(parallel, grads=True)


class TestCompiled(CompiledTest):
    @layouts(
        Layout(dp=2, zero=3, microbatches=2, recompute="full"),
        Layout(tp=2, recompute="selective", repack=False),  # which would bring other shapes
        Layout(cp=2, zero=1),
        Layout(pp=2, schedule="zb-h1", microbatches=2, repack=False),
    )
    def test_one_graph_at_any_depth(self, layout):
        self.assert_compiles(tiny("llama", num_hidden_layers=10), layout)

    def test_log_probs_run_the_graph_that_their_backward_pass_repeats(self):
        with traced() as made:
            model = compiled(Layout(pp=2, microbatches=2, repack=False)).apply(tiny("llama"))
            model.log_probs(batch(), grad=True).sum().backward()
        self.assertEqual(len(made), 1)

    def test_a_block_that_cannot_be_traced_warns_once_and_stays_exact(self):
        class Branching(plain.Block):
            def forward(self, x, turn):
                torch._dynamo.graph_break()
                return super().forward(x, turn)

        layout = Layout(tp=2, recompute="selective", compile=True)
        with pytest.warns(UserWarning, match="cannot make one graph of blocks.0.*test_compiled.py") as caught:
            self.assert_matches_one_process(plain.net(block=Branching), layout, spec=plain.spec())
        self.assertEqual(sum("compile=True" in str(warning.message) for warning in caught), 1)

    def test_layers_that_run_without_gradients_lose_no_other_gradient(self):
        class Gated(plain.Block):
            def forward(self, x, turn):
                with torch.no_grad():
                    gate = self.mlp(x).sigmoid()
                return super().forward(x * gate, turn)

        layout = Layout(tp=2, sequence_parallel=False)
        self.assert_compiles(plain.net(block=Gated), layout, [batch()], spec=plain.spec())

    def test_a_disabled_compiler_warns(self):
        with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="has no effect"):
            self.assert_matches_one_process(tiny("llama"), Layout(tp=2, compile=True), [batch()])


@pytest.mark.slow
class TestCompiledWithTheRest(CompiledTest):
    @layouts(
        Layout(tp=2),
        Layout(tp=2, sequence_parallel=False),
        Layout(zero=2, microbatches=2),
        Layout(pp=2, schedule="dualpipe", microbatches=4, recompute="selective"),
    )
    def test_transposed_layers_with_biases(self, layout):
        graphs = 2 if "microbatches" in layout.settings else 1  # Repacked, they differ in length.
        self.assert_compiles(tiny("gpt2"), layout, [batch(0), batch(1)], graphs)

    def test_inductor_leaves_alone_what_deferred_gradients_keep(self):
        layout = Layout(pp=2, schedule="zb-h1", microbatches=2, repack=False)
        self.assert_compiles(tiny("llama"), layout, backend="inductor")

    def test_inductor_scatters_into_no_gradient_that_is_deferred(self):
        class Scattering(plain.Block):
            def forward(self, x, turn):
                kept = x * 2
                kept[:, :, torch.arange(2, device=x.device)] = 0
                return (kept + self.mlp(x)).tanh() + self.attention(x, turn)

        layout = Layout(pp=2, schedule="zb-h1", microbatches=2)
        self.assert_compiles(plain.net(block=Scattering), layout, [batch()], 1, "inductor", spec=plain.spec())

    def test_inductor_with_transfers_and_several_rows(self):
        model = tiny("llama", num_hidden_layers=2)
        self.assert_compiles(model, Layout(tp=2), graphs=SHAPES, backend="inductor")

    def test_a_block_is_recomputed_as_it_ran_though_its_kind_has_given_up_since(self):
        """Inductor's dropout is not eager's."""
        ran = []

        class Branching(plain.Block):
            breaks = False

            def forward(self, x, turn):
                if self.breaks:
                    torch._dynamo.graph_break()
                ran.append((self.breaks, torch.compiler.is_compiling()))
                return super().forward(x, turn)

        model = plain.net(block=Branching)
        model.blocks[2].breaks = True
        model = Layout(recompute="full", compile=True).apply(model, spec=plain.spec())
        ran.clear()
        with traced(), pytest.warns(UserWarning, match="cannot make one graph of blocks.2"):
            model.forward_backward(share(batch(), model))
        forward = [(False, True), (False, True), (True, False)]
        self.assertEqual(ran, forward + forward[::-1])

    @parametrize("recompute", ["none", "selective", "full"])
    def test_a_rank_that_gives_up_alone_still_trades_tokens(self, recompute):
        """Ranks that share experts have batches of their own, so one may meet code that another does not."""
        model = tiny("mixtral", num_hidden_layers=2)
        refusing = mock.patch.object(CompiledBlock, "graph", side_effect=torch._dynamo.exc.Unsupported("no"))
        with traced(), refusing if self.rank else contextlib.nullcontext():
            warnings.filterwarnings("ignore", "compile=True cannot.*says: no")
            layout = Layout(ep=2, microbatches=2, recompute=recompute, compile=True)
            self.assert_matches_one_process(model, layout, [batch()])

    def test_a_second_kind_of_block_and_evaluation_take_a_graph_each(self):
        model, rows = tiny("gemma2", num_hidden_layers=4), packed(length=12)
        expected = plain_loss(model, rows).detach()
        with traced() as graphs:
            layout = Layout(tp=2, compile=True)
            self.assertEqual(layout.apply(copy.deepcopy(model)).evaluate(rows), expected)
            self.assert_matches_one_process(model, layout, [rows])
        self.assertEqual(len(graphs), 4)

    @parametrize("dimension", ["tensor", "pipeline"])
    def test_a_recipe_trains_thirty_blocks_of_smollm2_s_form_with_one_graph(self, dimension):
        sizes = {"hidden_size": 18, "num_attention_heads": 9, "num_key_value_heads": 3}
        with self.folder() as folder, mock.patch.dict(recipes.CONFIG, sizes, num_hidden_layers=30):
            if self.rank == 0:
                recipes.write_recipe(folder)
            dist.barrier()
            recipe = str(folder / "recipe.toml")
            overrides = {
                f"parallelism.{dimension}_parallel_degree": "2",
                "compile.enable": "true",
                "torch_5d.repack": "false",
                "validation.enable": "false",
                "torch_5d.sample_prompt": "",
            }
            with traced() as graphs:
                summary = loop.train(recipes.job_of(recipe, overrides, self.world_size))
            self.assertEqual(len(graphs), 1)
            if self.rank == 0:
                self.assertEqual(
                    recipes.numbers_of(summary), recipes.plain_run(recipe)[:6], rtol=1e-3, atol=0
                )

    def test_other_lengths_take_one_more_graph(self):
        batches = [packed(length=length) for length in (12, 16, 20, 10, 24, 14, 18, 22)]
        self.assert_compiles(tiny("llama"), Layout(tp=2), batches, graphs=SHAPES + 1)

    def test_adapters(self):
        """The first block's input needs no gradient, which makes it another kind."""
        self.assert_compiles(adapted(tiny("qwen3", num_hidden_layers=3)), Layout(tp=2), graphs=2 * SHAPES)

    def test_a_model_of_the_users_own(self):
        self.assert_compiles(plain.net(), Layout(cp=2), [batch(0), batch(1)], spec=plain.spec())

    @parametrize("name,dimension", [("olmo2", "tp"), ("gpt_neo", "cp")])
    def test_modules_that_run_on_gathered_features_or_tokens(self, name, dimension):
        model, layout = zoo.build(name), Layout(**{dimension: 2})
        with traced():
            warnings.filterwarnings("ignore", ".*cannot divide the work")
            self.assert_matches_one_process(model, compiled(layout), [batch(0), batch(1)])

    def test_fp8(self):
        model = test_float8.model(num_hidden_layers=1)
        with test_float8.with_torchao(), traced() as graphs:
            ours, wide = (
                self.gradients(model, Layout(compile=True, **test_float8.FP8)),
                self.gradients(model, Layout()),
            )
        self.assertEqual(len(graphs), 1)
        self.assertIn("float8", graphs[0].print_readable(print_output=False))
        for name, expected in wide.items():
            self.assertLess((ours[name] - expected).norm() / expected.norm(), 2**-3 * 1.5, name)

    def test_weight_gradients_wait_for_w(self):
        layout = Layout(pp=2, schedule="zb-v", stage_layers=[1] * 4, microbatches=4, compile=True)
        products, backward = [], Stage.backward

        def watched(stage, microbatch, grads, split):
            before = spy.call_count
            result = backward(stage, microbatch, grads, split)
            if split and stage.program.parts.exit not in stage.segments:  # The head's is made with the loss.
                products.append(spy.call_count - before)
            return result

        with (
            traced(),
            mock.patch.object(Stage, "backward", watched),
            mock.patch.object(
                Accumulator, "add_product", autospec=True, wraps=Accumulator.add_product
            ) as spy,
        ):
            self.gradients(tiny("llama", num_hidden_layers=4), layout)
        self.assertFalse(any(products))
        self.assertTrue(products or self.rank == 0)
        self.assertGreaterEqual(spy.call_count, 2 * 4 * 7)  # blocks x microbatches x layers

    def test_selective_recomputation_keeps_less_and_repeats_the_same_dropout(self):
        model = tiny("gpt2", resid_pdrop=0.3, attn_pdrop=0.3, n_inner=128, num_hidden_layers=1)
        kept, found = {}, {}
        for recompute in ("none", "selective", "full"):
            saved = {}

            def note(x, saved=saved):
                saved[x.untyped_storage().data_ptr()] = x
                return x

            with traced(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                found[recompute] = self.gradients(model, Layout(recompute=recompute, compile=True))
            kept[recompute] = sum(x.untyped_storage().nbytes() for x in saved.values())
        self.assertLess(kept["selective"], kept["none"])
        assert_same_gradients(found["selective"], found["none"])
        assert_same_gradients(found["full"], found["none"])
