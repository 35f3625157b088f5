"""Direct preference optimisation (DPO) under any layout, with differentiable `log_probs`.

    torch-5d launch --nproc 2 examples/dpo.py [MODEL]

A pair's loss is -log sigmoid(margin), where margin = beta x (chosen - rejected), and each of the two is an
answer's log-probability less the reference model's.
"""

import sys

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_5d as t5

PAIRS = [  # a prompt, the chosen answer and the rejected one
    ("Q: What is 2 + 2?\nA:", " 4.", " I would rather not say."),
    ("Q: Name a colour.\nA:", " Blue.", " Seven."),
    ("Q: Is ice cold?\nA:", " Yes, it is.", " No."),
    ("Q: What do bees make?\nA:", " Honey.", " Mostly noise."),
]


def dpo_backward(model, batch, reference, pairs, beta=0.1):
    """Adds the gradients of the mean loss over the `pairs` of all data ranks, and returns this rank's losses.

    Rows alternate between chosen and rejected. `reference` is each row's log-probability under the reference.
    """
    gain = model.log_probs(batch, grad=True).sum(1) - reference
    losses = -F.logsigmoid(beta * (gain[0::2] - gain[1::2]))
    (losses.sum() * model.data_size / pairs).backward()  # Gradients are averaged over data ranks.
    return losses.detach()


def encode(tokenizer, pairs):
    """Only answers have labels. Padding on the right needs no mask, since no real token sees it."""
    ids, labels = [], []
    for prompt, *answers in pairs:
        for answer in answers:
            asked, said = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer))
            ids.append(torch.tensor(asked + said))
            labels.append(torch.tensor([-100] * len(asked) + said))
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}


def main(name="HuggingFaceTB/SmolLM2-135M"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = t5.parallelize(model, t5.init_mesh(pp=2), t5.Plan(microbatches=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = encode(AutoTokenizer.from_pretrained(name), PAIRS[model.data_rank :: model.data_size])

    reference = model.log_probs(batch).sum(1)  # The reference is the model before training: no second copy.
    for step in range(1, 4):
        losses = dpo_backward(model, batch, reference, pairs=len(PAIRS))
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {losses.mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
