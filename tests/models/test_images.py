"""Vision-language models with images. `scripts/sweep.py --images` tries all of them."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.testing._internal.common_utils import parametrize
from transformers import AutoModelForImageTextToText

import torch_5d as t5
from tests.invariant import InvariantTest, Layout, assert_same_gradients, layouts
from tests.models import vision_zoo
from tests.models.vision_sweeping import ROWS, compare
from tests.models.vision_zoo import Documents
from torch_5d.runtime.tower import Tower


class ImagesTest(InvariantTest):
    def assert_exact(self, plain, layout, *batches):
        with warnings.catch_warnings(action="ignore"):
            model = layout.apply(copy.deepcopy(plain))
        for rows in batches or ROWS.values():
            documents = Documents(plain, rows)
            compare(model, documents, *documents.reference(plain))
        return model


class TestTwoRanks(ImagesTest):
    @parametrize(
        "name, layout",
        [
            ("qwen3_vl", Layout(cp=2)),  # deep-stack features, and three rows of positions
            ("qwen3_vl", Layout(pp=2, schedule="zb-v", microbatches=2, stage_layers=[0, 1, 1, 0])),
            ("gemma3", Layout(cp=2)),  # an image's tokens see each other, within a window
            ("paligemma", Layout(tp=2)),  # and so does the whole prompt
            ("smolvlm", Layout(zero=3, microbatches=2)),
        ],
        name_fn=lambda name, layout: f"{name}_{layout}".partition("_stage")[0],
    )
    def test_one_dimension(self, name, layout):
        self.assert_exact(vision_zoo.build(name), layout)

    def test_text_gives_the_tower_no_gradient(self):
        """Also after a batch with images. Zeros would let an optimizer decay it."""
        model = self.assert_exact(vision_zoo.build("llava"), Layout(zero=3), ROWS["padded"], [[0], [0]])
        self.assertEqual([n for n, x in model.named_parameters() if "vision" in n and x.grad is not None], [])

    def test_an_indexer_gets_no_gradient(self):
        """As in one process. With zeros an optimizer would decay it."""
        model = self.assert_exact(vision_zoo.build("hy_v4_vl"), Layout(zero=3), ROWS["padded"])
        self.assertEqual({x.grad for name, x in model.named_parameters() if ".indexer." in name}, {None})

    @layouts(Layout(cp=2), Layout(tp=2, sequence_parallel=False))
    def test_each_image_is_encoded_once(self, layout):
        plain = vision_zoo.build("llava")
        with mock.patch.object(Tower, "_encode", autospec=True, side_effect=Tower._encode) as encode:
            self.assert_exact(plain, layout, [[3], [1]])
        self.assertEqual([len(call.args[2]["pixel_values"]) for call in encode.call_args_list], [2])

    @parametrize("name", ["qwen2_vl", "gemma3"])
    def test_equal_tokens_with_other_images_share_nothing(self, name):
        plain = vision_zoo.build(name)
        documents = Documents(plain, [[1], [0]])
        first = documents.rows[0][0]
        documents.rows.append([first | {"pixel_values": -first["pixel_values"]}])
        model = Layout(cp=2).apply(copy.deepcopy(plain))
        compare(model, documents, *documents.reference(plain))
        self.assertLessEqual(model.metrics["computed_tokens"], int(documents.batch()["attention_mask"].sum()))

    @parametrize("name", ["qwen3_vl", "gemma3"])
    def test_the_text_before_images_is_shared(self, name):
        plain, prefix = vision_zoo.build(name), range(20, 60)
        model = Layout(cp=2, microbatches=2).apply(copy.deepcopy(plain))
        for rows in ROWS.values():
            documents = Documents(plain, rows, prefix=prefix)
            compare(model, documents, *documents.reference(plain))
            tokens = int(documents.batch()["attention_mask"].sum())
            self.assertLessEqual(model.metrics["computed_tokens"], tokens - 2 * len(prefix))

    @parametrize("name", ["qwen3_vl", "gemma3"])
    def test_repacking_keeps_images_that_no_label_follows(self, name):
        """The tower's gradients are zeros, and not None. The text after the images is dropped."""
        plain = vision_zoo.build(name)
        documents = Documents(plain, [[1], [2], [0]])
        for (document,) in documents.rows:
            document["labels"][:, 2:] = -100
        model = Layout(tp=2, microbatches=2).apply(copy.deepcopy(plain))
        compare(model, documents, *documents.reference(plain))
        self.assertLess(model.metrics["computed_tokens"], int(documents.batch()["attention_mask"].sum()) - 3)

    def test_a_list_is_repacked_to_lengths_for_compiled_blocks(self):
        plain = vision_zoo.build("qwen3_vl")
        documents = Documents(plain, ROWS["padded"], prefix=range(20, 60))
        loss, expected = documents.reference(plain)
        with torch.compiler.set_stance("force_eager"):
            model = Layout(cp=2, compile=True).apply(copy.deepcopy(plain))
            self.assertEqual(model.forward_backward([documents.batch(i, 2) for i in (0, 1)]), loss)
        self.assertEqual(model.metrics["computed_tokens"] % 16, 0)
        assert_same_gradients(t5.full_state_dict(model, grads=True), expected)

    def test_bad_batches_fail_on_every_rank(self):
        plain = vision_zoo.build("qwen2_vl")
        model, documents = Layout(cp=2).apply(copy.deepcopy(plain)), Documents(plain, [[2], [1]])
        good, token = documents.batch(), plain.config.image_token_id
        text = good["input_ids"].masked_fill(good["input_ids"] == token, 20)
        grids = {"image_grid_thw": good["image_grid_thw"][:2]}
        for change, message in [
            ({"input_ids": text}, "and 0 placeholders"),
            ({"pixel_values": good["pixel_values"][:, :5]}, "cannot encode the batch's images"),
            ({"pixel_values": good["pixel_values"].tolist()}, "return_tensors"),
            (grids, "placeholders|positions"),
            ({"mm_token_type_ids": good["mm_token_type_ids"][:1]}, "shaped like input_ids"),
            ({"pixel_values": good["pixel_values"] + dist.get_rank()}, "different batches"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                model.forward_backward(good | change)
        self.assertTrue(all(x.grad is None for x in model.parameters()))
        compare(model, documents, *documents.reference(plain))


@pytest.mark.slow
class TestFourRanks(ImagesTest):
    world_size = 4

    @parametrize("name", ["qwen3_vl_moe", "gemma4", "llava_next", "mistral3"])
    def test_dimensions_together(self, name):
        ep = 4 if name.endswith("moe") else 1
        self.assert_exact(vision_zoo.build(name), Layout(tp=2, cp=2, ep=ep, recompute="selective"))
        self.assert_exact(vision_zoo.build(name), Layout(pp=2, zero=3, schedule="dualpipe", microbatches=4))

    @parametrize("frozen", ["visual", "visual.blocks", "language_model"])
    def test_frozen_parts(self, frozen):
        plain = vision_zoo.build("qwen3_vl")
        plain.model.get_submodule(frozen).requires_grad_(False)
        self.assert_exact(plain, Layout(pp=2, cp=2, microbatches=2), ROWS["padded"])

    def test_lora_in_the_tower_and_the_blocks(self):
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        plain = get_peft_model(vision_zoo.build("qwen2_5_vl"), config)
        self.assert_exact(plain, Layout(tp=2, zero=3, recompute="full"), ROWS["padded"])

    def test_videos_beside_images(self):
        plain = vision_zoo.build("qwen2_5_vl")
        config, generator = plain.config, torch.Generator().manual_seed(0)
        ids = torch.randint(20, 70, (2, 19), generator=generator)
        ids[0, 2:4], ids[0, 6:14], ids[1, 3:7] = config.image_token_id, *[config.video_token_id] * 2
        types = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        batch = {
            "input_ids": ids,
            "labels": ids.masked_fill(types > 0, -100),
            "mm_token_type_ids": types,
            "pixel_values": torch.randn(8, 96, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 2]]),
            "pixel_values_videos": torch.randn(48, 96, generator=generator),
            "video_grid_thw": torch.tensor([[2, 4, 4], [2, 2, 4]]),
            "second_per_grid_ts": torch.tensor([1.0, 2.0]),
        }
        model = Layout(tp=2, cp=2, microbatches=2).apply(copy.deepcopy(plain))
        (loss := plain(**batch).loss).backward()
        self.assertEqual(model.forward_backward(batch), loss)
        expected = {name: x.grad for name, x in plain.named_parameters()}
        assert_same_gradients(t5.full_state_dict(model, grads=True), expected)

    def test_a_call_and_log_probs(self):
        plain = vision_zoo.build("qwen3_vl")
        model, batch = (
            Layout(tp=2, cp=2).apply(copy.deepcopy(plain)),
            Documents(plain, ROWS["padded"]).batch(),
        )
        (expected := plain(**batch)).loss.backward()
        model(**batch).loss.backward()
        grads = {name: x.grad for name, x in plain.named_parameters()}
        assert_same_gradients(t5.full_state_dict(model, grads=True), grads)
        labels = batch["labels"][:, 1:]
        each = torch.nn.functional.cross_entropy(expected.logits[:, :-1].mT, labels, reduction="none")
        self.assertEqual(model.log_probs(batch)[:, 1:], -each)

    def test_a_checkpoint_and_an_export(self):
        """From files with a processor's, through a step and another layout, to `from_pretrained`."""
        plain, processor = vision_zoo.build("qwen3_vl"), '{"processor_class": "Qwen3VLProcessor"}'
        documents = Documents(plain, ROWS["padded"])

        def laid_out(layout):
            with torch.device("meta"):
                empty = AutoModelForImageTextToText.from_config(copy.deepcopy(plain.config))
            model = layout.apply(empty, weights=folder / "start")
            return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        with self.folder() as folder:
            if self.rank == 0:
                copy.deepcopy(plain).save_pretrained(folder / "start")
                (folder / "start/processor_config.json").write_text(processor)
            dist.barrier()
            model, optimizer = laid_out(Layout(pp=2, zero=3))
            model.forward_backward(documents.batch(model.data_rank, model.data_size))
            optimizer.step()
            t5.save(folder / "saved", model, optimizer)
            model, optimizer = laid_out(Layout(tp=2, cp=2))
            t5.load(folder / "saved", model, optimizer)
            t5.export_hf(folder / "export", model)
            exported = AutoModelForImageTextToText.from_pretrained(folder / "export")
            self.assertEqual((folder / "export/processor_config.json").read_text(), processor)
        grads = documents.reference(plain)[1]
        stepped = {name: x.detach() - 0.1 * grads[name] for name, x in plain.named_parameters()}
        self.assertEqual(dict(exported.named_parameters()), stepped)


@pytest.mark.long
class TestSixteenRanks(ImagesTest):
    world_size = 16

    def test_all_five_dimensions(self):
        layout = Layout(pp=2, dp=2, cp=2, tp=2, ep=2, microbatches=2)
        self.assert_exact(vision_zoo.build("qwen3_5_moe", blocks=4), layout, ROWS["packed"])
