from unittest import mock

import pytest
import torch
from torch.testing._internal.common_utils import parametrize

from tests.context.stand_ins import cuda_route
from tests.invariant import InvariantTest, Layout, layouts, share
from tests.runtime.test_compiled import traced
from tests.tiny import batch, packed, padded, tiny
from torch_5d.context import ring
from torch_5d.core.comm import collectives


class TestContext(InvariantTest):
    world_size = 4

    @parametrize("family", ["gemma2", "deepseek_v3"])
    @layouts(
        Layout(),
        Layout(cp=4),
        Layout(cp=2, tp=2),
        Layout(cp=2, pp=2, recompute="selective"),
        Layout(cp=2, tp=2, context="all-gather"),
        Layout(cp=4, context="ulysses", recompute="selective"),
        Layout(cp=4, context="ulysses-ring", ranks_per_node=2),
    )
    def test_packed_and_padded(self, family, layout):
        ep = {"ep": 2} if family == "deepseek_v3" else {}
        self.assert_matches_one_process(tiny(family), Layout(**layout.settings, **ep), [packed(), padded()])

    @layouts(
        Layout(cp=4, zero=3), Layout(cp=2, tp=2, recompute="selective"), Layout(cp=2, pp=2, schedule="zb-v")
    )
    def test_latents_travel_in_place_of_keys_and_values(self, layout):
        sizes = set()

        def exchange(sends, receives, group):
            sizes.update(x.shape[2:] for _, x in sends)
            return collectives.exchange(sends, receives, group)

        with mock.patch.object(ring, "exchange", exchange):
            self.assert_matches_one_process(tiny("deepseek_v3"), layout, [packed()])
        self.assertEqual(sizes, {(1, 8 + 4)})

    @pytest.mark.slow
    def test_compiled_latents_on_a_gpus_route(self):
        with cuda_route() as ran, traced():
            layout = Layout(cp=2, tp=2, compile=True, recompute="selective")
            self.assert_matches_one_process(tiny("deepseek_v3"), layout, [packed(), padded()])
        self.assertTrue(ran)

    @parametrize("family", ["gemma2", "deepseek_v3", "mistral"])
    @layouts(Layout(recompute="selective"), Layout(cp=2, tp=2))
    def test_a_gpus_route(self, family, layout):
        with cuda_route() as ran:
            self.assert_matches_one_process(tiny(family), layout, [packed(), padded()])
        self.assertTrue(ran)

    @parametrize("family", ["llama", "gpt2", "mistral"])
    def test_labels_on_padding_are_used_as_given(self, family):
        rows = padded()
        self.assert_matches_one_process(
            tiny(family), Layout(cp=2), [rows | {"labels": rows["input_ids"]}, packed()]
        )

    @parametrize(
        "rope",
        [
            {"rope_type": "dynamic", "factor": 4.0},
            {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 8}
            | {"short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0]},
        ],
        name_fn=lambda rope: rope["rope_type"],
    )
    @layouts(Layout(cp=4), Layout(cp=2, tp=2), Layout(pp=2))
    def test_rotary_tables_that_read_the_longest_position(self, rope, layout):
        model = tiny("llama", max_position_embeddings=8, rope_parameters=rope | {"rope_theta": 100.0})
        rows = packed()
        rows["position_ids"][3] = torch.arange(13)
        self.assert_matches_one_process(model, layout, [rows])

    def test_a_document_does_not_see_the_one_before(self):
        model = Layout(cp=2).apply(tiny("llama"))
        rows = {
            "input_ids": batch(rows=1, length=12)["input_ids"],
            "position_ids": torch.arange(12)[None] % 7,
        }
        before = model(**rows).logits
        rows["input_ids"][0, 2] += 1
        moved = (model(**rows).logits != before).any(-1)[0]
        self.assertEqual(moved.tolist(), [False] * 2 + [True] * 5 + [False] * 5)

    def test_every_target_is_the_true_next_token(self):
        model, seen = Layout(cp=2).apply(tiny("llama")), []

        def loss_fn(logits, targets):
            seen.extend(targets.tolist())
            return logits.sum(-1)

        model.forward_backward(share({"input_ids": torch.arange(8).repeat(2, 1)}, model), loss_fn=loss_fn)
        self.assertEqual(seen, [[1, 2, 7], [3, 4, 5, 6]][self.rank % 2])
        self.assertEqual(model.metrics["tokens"], 14)
