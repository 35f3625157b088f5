"""Every shipped recipe, shrunk: a step of its run against the plain model in one process."""

import contextlib
import io
import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from torch.testing._internal.common_utils import parametrize
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import torch_5d as t5
from tests.expert.test_balance import with_balance_loss
from tests.expert.test_model import routers
from tests.invariant import (
    InvariantTest,
    assert_copies_identical,
    assert_same_gradients,
    gradients,
    plain_loss,
    share,
)
from tests.models.test_auxiliary import documents, mtp_balance_loss, mtp_loss
from torch_5d.expert.routing import Rule
from torch_5d.recipe import trainable
from torch_5d.recipe.architecture import config_of
from torch_5d.recipe.layout import lay_out, world_of
from torch_5d.recipe.reader import read_recipe, shipped
from torch_5d.recipe.shrink import shrink
from torch_5d.train.consensus import from_coordinator
from torch_5d.train.job import prepare
from torch_5d.train.loop import TrainingLoop

BY_RANKS = {
    2: "llama3-8b llama3-8b-4m olmo-7b smollm2-135m-chat smollm2-135m-lora",
    4: "llama3-8b-128k llama3-8b-1m mixtral-8x7b smollm2-135m",
    8: "deepseek-llm-67b deepseek-v3 gemma2-27b gpt-175b gpt-1t llama3-405b llama3-70b llama3-70b-128k "
    "qwen3.5-35b-a3b yi-34b yi-lightning",
    16: "demo llama3-405b-128k",
}


def recipes_on(ranks):
    return parametrize("name", BY_RANKS[ranks].split(), name_fn=lambda name: re.sub(r"\W", "_", name))


def test_shrinking_keeps_every_dimension_and_feature():
    ranks_of = {name: ranks for ranks, names in BY_RANKS.items() for name in names.split()}
    assert ranks_of.keys() == shipped().keys()
    for name, expected in ranks_of.items():
        recipe, _ = read_recipe(name, {})
        small, ranks = shrink(recipe)
        features = []
        for one, world in ((recipe, world_of(recipe)), (small, ranks)):
            layout = lay_out(one, world)
            plan, routing = layout.plan, layout.plan.routing
            features.append(
                [
                    {dimension for dimension, size in (layout.mesh | {"ep": plan.ep}).items() if size > 1},
                    (plan.schedule, plan.zero, plan.context, plan.recompute, plan.sequence_parallel),
                    routing and (routing.reach / routing.groups, routing.balance_loss, routing.bias_rate),
                    one.torch_5d.batch_warmup_steps > 0,
                    config_of(one, download=False).model_type,
                ]
            )
        assert (ranks, features[1]) == (expected, features[0]), name


def reference_of(job, weights):
    auto = AutoModelForImageTextToText if hasattr(job.config, "vision_config") else AutoModelForCausalLM
    plain = auto.from_config(
        job.config, attn_implementation="eager", experts_implementation="eager", dtype="float32"
    )
    plain = trainable.applied(plain, job.recipe)
    plain.load_state_dict(weights)
    if (
        routing := job.layout.plan.routing
    ) and routing.groups > 1:  # The model's own router scores nodes otherwise.
        config = job.config
        rule = Rule(config.n_routed_experts, config.num_experts_per_tok, "sigmoid", True, 2.5)
        for r in routers(plain):
            r.forward = lambda x, r=r: rule.route(
                x.flatten(0, -2), r.weight, r.e_score_correction_bias, routing
            )
    return plain


def job_of(name, folder):
    """One step, on a text that is quick to check."""
    recipe, left = read_recipe(name, {"job.dump_folder": str(folder), "metrics.enable_tensorboard": "false"})
    recipe, ranks = shrink(recipe)
    lines = [json.dumps({"text": f"line {7**i}"}) for i in range(5, 70)]
    (folder / "text.jsonl").write_text("\n".join(lines))
    recipe = replace(
        recipe,
        training=replace(recipe.training, steps=1, dataset_path=str(folder / "text.jsonl")),
        validation=replace(recipe.validation, enable=False),
        torch_5d=replace(recipe.torch_5d, sample_prompt=""),
    )
    return prepare(recipe, left, ranks, "cpu")


class Shrunk(InvariantTest):
    def assert_trains(self, name):
        with self.folder() as folder:
            jobs = [job_of(name, folder) if self.rank == 0 else None]
            dist.broadcast_object_list(jobs)
            (job,), grads = jobs, {}
            empty = trainable.empty_model(job.recipe, job.config)
            model = t5.parallelize(empty, t5.init_mesh(**job.layout.mesh), job.layout.plan)
            start = t5.full_state_dict(model)

            def clip(max_norm, inner=model.clip_grad_norm_):
                grads.update(t5.full_state_dict(model, grads=True))
                return inner(max_norm)

            with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(model, "clip_grad_norm_", clip):
                summary = TrainingLoop(job, model, from_coordinator(job.identity)).run()
            batch = next(job.training.batches(summary["rows"]))
            after = float(model.evaluate(share(batch, model)))
            assert_copies_identical(model)
        if self.rank == 0:
            (step,) = summary["training"]
            plain = reference_of(job, start)
            if routing := job.layout.plan.routing:
                # A plain recurrent layer would carry its state from one document into the next.
                apart = [{"input_ids": ids, "labels": labels[None]} for ids, labels, _ in documents(batch)]
                loss, further, _ = with_balance_loss(plain, batch, routing.balance_loss, apart)
            else:
                loss, further = plain_loss(plain, batch), 0
            if weight := job.recipe.torch_5d.mtp_weight:
                further += mtp_loss(plain, batch, weight)
                further += routing.balance_loss * mtp_balance_loss(plain, batch)
            (loss + further).backward()
            # Text gives a tower no gradient.
            expected = {key: x for key, x in gradients(plain).items() if ".visual." not in key}
            norm = assert_same_gradients(grads, expected)
            self.assertEqual(step["grad_norm"], norm.item(), rtol=1e-4, atol=0)
            self.assertEqual(step["loss"], loss.item(), rtol=1e-5, atol=0)
            self.assertLess(after, step["loss"] - 0.02)


@pytest.mark.slow
class TestOnTwo(Shrunk):
    world_size = 2

    @recipes_on(2)
    def test_recipe(self, name):
        self.assert_trains(name)


@pytest.mark.slow
class TestOnFour(Shrunk):
    world_size = 4

    @recipes_on(4)
    def test_recipe(self, name):
        self.assert_trains(name)


@pytest.mark.long
class TestOnEight(Shrunk):
    world_size = 8

    @recipes_on(8)
    def test_recipe(self, name):
        self.assert_trains(name)


@pytest.mark.slow
class TestOnSixteen(Shrunk):
    world_size = 16

    @recipes_on(16)
    def test_recipe(self, name):
        self.assert_trains(name)
