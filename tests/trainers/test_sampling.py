"""GRPO with samples of its own, and the plain copy that draws them."""

from statistics import mean

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import PeftModel

import torch_5d as t5
from tests.trainers.support import TrainersTest, dataset, lora, low_ids, make


class TestSampling(TrainersTest):
    @pytest.mark.slow
    def test_grpo_raises_a_reward_under_a_pipeline(self):
        settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 20, "num_generations": 8}
        settings |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
        given = {"rollout_func": None}
        trainer = make("GRPOTrainer", self.stored(), self.folder(), {"pp": 2}, given, **settings)
        trainer.train()
        rewards = [x["reward"] for x in trainer.state.log_history if "reward" in x]
        self.assertLess(mean(rewards[:2]), 0.6)
        self.assertGreater(mean(rewards[-2:]), 0.9)

    def test_ranks_share_a_prompts_samples_out_and_compute_it_once(self):
        scored, batches = [], []

        def reward(completion_ids, **_):
            scored.append(completion_ids)
            return low_ids(completion_ids)

        for prompts in (1, 2):
            given = {"rollout_func": None, "reward_funcs": reward}
            settings = {"max_steps": 1, "gradient_accumulation_steps": prompts}
            trainer = make("GRPOTrainer", self.stored(), self.folder(), {"tp": 2}, given, **settings)
            trainer.train()
            batches += trainer._buffered_inputs
        everyones = [None] * 2
        dist.all_gather_object(everyones, scored[0])
        self.assertEqual([len(x) for x in everyones], [2, 2])
        self.assertNotEqual(*map(str, everyones))
        self.assertEqual([len(x["prompt_ids"].unique(dim=0)) for x in batches], [1, 1, 1])

    @pytest.mark.slow
    def test_it_generates_as_the_saved_model_does_and_then_keeps_no_copy(self):
        folder, out, ids = self.stored("qwen3"), self.folder(), torch.tensor([[5, 9, 3]])
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder)
            )
        given = {
            "model": empty,
            "weights": folder,
            "peft_config": lora(),
            "train_dataset": dataset("SFTTrainer"),
        }
        trainer = make("SFTTrainer", folder, out, {"pp": 2}, given)
        trainer.train()
        trainer.save_model()
        plain = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), out)
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        found, expected = (
            model.generate(input_ids=ids, **options).logits for model in (trainer.model, plain)
        )
        self.assertEqual(found, expected, rtol=1e-4, atol=1e-4)
        self.assertTrue(all(x.is_meta for x in trainer.model._plain_copy._model.parameters()))
        with trainer.model.disable_adapter(), self.assertRaisesRegex(t5.PlanError, "they are disabled"):
            trainer.model.generate(input_ids=ids)
        dist.barrier()
