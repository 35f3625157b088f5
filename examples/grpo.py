"""Group relative policy optimisation (GRPO) under a pipeline, with TRL. The reward is for short answers.

    torch-5d launch --nproc 2 examples/grpo.py [MODEL]

Each rank samples its share of the answers from a plain copy of the model, which `stream_weights` fills.
A prompt then goes through the pipeline once for all its answers.
"""

import sys

import torch
from datasets import Dataset
from trl import GRPOConfig

import torch_5d as t5
from torch_5d.trainers import GRPOTrainer

TOPICS = ["the sea", "bees", "ice", "the moon", "bread", "rivers", "chess", "owls"]


def brevity(completion_ids, **_):
    return [-float(len(ids)) for ids in completion_ids]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    prompts = [[{"role": "user", "content": f"Say a word about {topic}."}] for topic in TOPICS]
    on_gpu = torch.cuda.is_available()
    args = GRPOConfig(
        "outputs/grpo",
        max_steps=8,
        learning_rate=2e-5,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=24,
        logging_steps=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    data = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(name, brevity, args, data, mesh=t5.init_mesh(pp=2), plan=t5.Plan(microbatches=2))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
