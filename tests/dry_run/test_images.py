"""A dry run of a vision-language model."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.models import vision_zoo
from torch_5d import Plan
from torch_5d._parallelize import validate
from torch_5d.dry_run.step import DryRunJob, dry_run
from torch_5d.models.vision.cost import tower_cost


def empty(config):
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config)


@pytest.mark.slow
def test_images_take_memory_and_travel():
    def run(share, recompute="none"):
        plan = Plan(image_share=share, param_dtype=torch.bfloat16, recompute=recompute)
        return dry_run(
            DryRunJob(lambda: empty(vision_zoo.config("qwen3_vl")), {"cp": 2}, plan, 1, 4096)
        ).measured

    text, pictured = run(0), run(0.3)
    assert "images" not in text.sent_by("dimension")
    assert pictured.sent_by("dimension")["images"] > 0
    assert pictured.items["activations"] > 1.5 * text.items["activations"]
    assert run(0.3, "selective").items["activations"] < pictured.items["activations"]


def test_the_tower_counts_in_the_cut_of_stages():
    model = empty(vision_zoo.config("qwen2_vl", blocks=8))
    layers = [validate(model, {"pp": 2}, Plan(image_share=x)).stages.layers for x in (0, 0.05, None)]
    assert layers[0][0] > layers[1][0] > layers[2][0]
    trained = tower_cost(model)
    assert (trained.parameters, trained.patches) == (model.model.visual.num_parameters(), 4)
    model.model.visual.requires_grad_(False)
    assert tower_cost(model).of_token(1) == pytest.approx(trained.of_token(1) / 3)
