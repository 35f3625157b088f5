"""SmolLM2 learns an answer by SFT, and then by DPO to prefer another. Each result is a plain model."""

import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_5d as t5
from tests.trainers.support import TrainersTest
from torch_5d.trainers import DPOTrainer, SFTTrainer

QUESTION = [{"role": "user", "content": "Who keeps the lighthouse?"}]
USUAL, RARE = ([{"role": "assistant", "content": x}] for x in ("Odile Marchetti does.", "A purple walrus."))


def answer(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    said = model.generate(**asked, max_new_tokens=12, do_sample=False)[0, asked["input_ids"].size(1) :]
    return tokenizer.decode(said)


@pytest.mark.long
class TestSmolLM2(TrainersTest):
    def test_it_answers_as_it_was_taught(self):
        out = self.folder()
        common = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no"}
        data = Dataset.from_dict({"prompt": [QUESTION] * 4, "completion": [USUAL, USUAL, USUAL, RARE]})
        args = trl.SFTConfig(
            f"{out}/sft", per_device_train_batch_size=2, max_steps=10, learning_rate=3e-4, **common
        )
        trainer = SFTTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct", args, train_dataset=data, plan=t5.Plan(zero=1)
        )
        trainer.train()
        trainer.save_model()
        self.assertEqual(answer(out / "sft"), "Odile Marchetti does.<|im_end|>")

        data = Dataset.from_dict({"prompt": [QUESTION], "chosen": [RARE], "rejected": [USUAL]})
        args = trl.DPOConfig(f"{out}/dpo", max_steps=3, learning_rate=2e-5, **common)
        trainer = DPOTrainer(f"{out}/sft", args=args, train_dataset=data, mesh=t5.init_mesh(pp=2))
        trainer.train()
        trainer.save_model()
        self.assertEqual(answer(out / "dpo"), "A purple walrus.<|im_end|>")
        dist.barrier()
