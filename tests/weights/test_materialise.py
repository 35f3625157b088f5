import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, assert_copies_identical
from tests.tiny import MAIN, MOE, batch, config, tiny
from torch_5d.weights.sources import open_source


def on_meta(family, **overrides):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config(family, **overrides))


class Allocated(TorchDispatchMode):
    """The largest tensor that was really allocated."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def each_layout(family):
    ep = 2 if family in MOE else 1
    return Layout(ep=ep), Layout(tp=4, ep=ep, expert_tp=ep), Layout(pp=2, tp=2), Layout(dp_replicate=2, cp=2)


class TestMaterialise(InvariantTest):
    world_size = 4

    @parametrize("family", MAIN)
    def test_weights_from_a_seed_do_not_depend_on_the_layout(self, family):
        expected = tiny(family)
        source = open_source(on_meta(family), None, 7)
        for name, x in expected.state_dict().items():
            source.fill(name, tuple(slice(0, n) for n in x.shape), x)
        for layout in each_layout(family):
            model = Layout(seed=7, **layout.settings).apply(on_meta(family))
            self.assertEqual(t5.full_state_dict(model), dict(expected.state_dict()), rtol=0, atol=0)
            assert_copies_identical(model)
        self.assert_step(model, expected, batch())

    @parametrize("family", MAIN)
    def test_weights_from_a_folder(self, family):
        expected = tiny(family)
        with self.folder() as folder:
            expected.save_pretrained(folder)
            dist.barrier()
            for layout in each_layout(family):
                model = layout.apply(on_meta(family), weights=folder)
                self.assertEqual(t5.full_state_dict(model), dict(expected.state_dict()), rtol=0, atol=0)
        self.assert_step(model, expected, batch())

    def test_a_plain_module(self):
        with torch.device("meta"):
            model = plain.Net()
        for block in model.blocks:
            block.gain = torch.nn.Parameter(torch.tensor(0.5))
        model, reference = Layout(tp=2, cp=2).apply(model, spec=plain.spec()), plain.net()
        reference.load_state_dict(t5.full_state_dict(model))
        self.assert_step(model, reference, batch())

    def test_a_rank_allocates_only_its_shards(self):
        model = on_meta("llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=1)
        with Allocated() as allocated:
            model = Layout(tp=2).apply(model)
        self.assertEqual(allocated.nbytes, 512 * 4096 * 4 // dist.get_world_size())

    def test_a_folder_that_one_rank_cannot_see(self):
        with self.folder() as folder, self.assertRaisesRegex(t5.PlanError, "On rank 2: .*no/such/folder"):
            tiny("llama").save_pretrained(folder)
            dist.barrier()
            Layout().apply(on_meta("llama"), weights="./no/such/folder" if self.rank == 2 else folder)
