import shutil
import tempfile
import weakref

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests.invariant import Layout, layouts
from tests.ranks import RanksTest
from tests.tiny import tiny


@instantiate_parametrized_tests
class TestStream(RanksTest):
    def assert_same(self, found, expected):
        torch.testing.assert_close({key: x.cpu() for key, x in found}, expected, rtol=0, atol=0)

    @layouts(Layout(pp=2), Layout(tp=2), Layout(ep=2))
    @parametrize("dtype", [None, torch.bfloat16], name_fn=lambda x: str(x).removeprefix("torch."))
    def test_it_gives_what_an_export_holds(self, layout, dtype):
        folders = [tempfile.mkdtemp() if self.rank == 0 else None]
        dist.broadcast_object_list(folders)
        source, export = f"{folders[0]}/source", f"{folders[0]}/export"
        if self.rank == 0:
            self.addCleanup(shutil.rmtree, folders[0])
            tiny("mixtral", tie_word_embeddings=True).save_pretrained(source)
            stored = load_file(f"{source}/model.safetensors") | {"mtp.weight": torch.randn(3, 5)}
            save_file(stored, f"{source}/model.safetensors")
        dist.barrier()
        model = layout.apply(AutoModelForCausalLM.from_pretrained(source))
        t5.export_hf(export, model, dtype=dtype)
        expected = load_file(f"{export}/model.safetensors")
        self.assertIn("mtp.weight", expected)
        self.assert_same(t5.stream_weights(model, dtype=dtype), expected)
        dist.barrier()

    def test_a_tensor_is_the_callers_own_and_is_not_kept(self):
        plain = tiny("llama")
        expected = {name: x.clone() for name, x in plain.state_dict().items()}
        model = Layout(zero=0).apply(plain)
        held = []
        for name, tensor in t5.stream_weights(model):
            self.assertEqual(tensor.cpu(), expected[name])
            self.assertFalse(any(earlier() is not None for earlier in held))
            held.append(weakref.ref(tensor.zero_()))
        self.assert_same(t5.stream_weights(model), expected)

    @layouts(Layout(pp=2), Layout(tp=2, ep=2))
    def test_adapters_are_merged_under_the_plain_models_names(self, layout):
        def adapted():
            plain = tiny("mixtral")
            torch.manual_seed(0)
            experts = ["mlp.experts.gate_up_proj"]
            config = LoraConfig(target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
            return get_peft_model(plain, config)

        found = t5.stream_weights(layout.apply(adapted()), original_format=False)
        self.assertEqual({key: x.cpu() for key, x in found}, dict(adapted().merge_and_unload().state_dict()))

    def test_bad_arguments_are_refused_at_once(self):
        with self.assertRaisesRegex(ValueError, "Pass the model that parallelize returned"):
            t5.stream_weights(tiny("llama"))
        with self.assertRaisesRegex(ValueError, "dtype='bf16' is no type of weights"):
            t5.stream_weights(Layout().apply(tiny("llama")), dtype="bf16")
