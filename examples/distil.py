"""Distillation: a student learns a teacher's distribution over each next token, under any layout.

    torch-5d launch --nproc 2 examples/distil.py [TEACHER [STUDENT]]

The teacher's logits go in `logit_extras` just as it returns them, and reach `loss_fn` beside the student's
for the same tokens. The two models must share a tokenizer.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_5d as t5

TEXTS = ["Water boils at 100 degrees.", "Bees make honey.", "The moon circles the earth.", "Ice is cold."]


def divergence(logits, targets, teacher):
    """Each token's KL divergence from the teacher."""
    theirs = teacher.float().log_softmax(-1)
    return (theirs.exp() * (theirs - logits.log_softmax(-1))).sum(-1)


def main(teacher="HuggingFaceTB/SmolLM2-135M-Instruct", student="HuggingFaceTB/SmolLM2-135M"):
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    student = AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32)
    student = t5.parallelize(student, t5.init_mesh(pp=2), t5.Plan(microbatches=2))
    teacher = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5)
    batch = tokenizer(TEXTS[student.data_rank :: student.data_size], padding=True, return_tensors="pt")

    for step in range(1, 4):
        with torch.no_grad():
            extras = {"teacher": teacher(**batch).logits}
        loss = student.forward_backward({**batch, "logit_extras": extras}, loss_fn=divergence)
        student.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {loss:.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
