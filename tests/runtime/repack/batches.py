"""Random trees of documents, as rows with any padding, and what the plain model makes of them."""

import contextlib
import random
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 37
FORMS = ("dense", "right", "left", "holes", "packed", "packed and padded")


class Drawn(NamedTuple):
    batch: dict
    owners: torch.Tensor  # [rows, length]: each place's document, numbered through the batch


def forest(draw, length):
    """Yields documents of at most `length()` tokens. Most start with a part, or all, of an earlier one."""
    earlier = []
    while True:
        size = length()
        start = draw.choice(earlier) if earlier and draw.random() < 0.8 else []
        start = start[: draw.choice([size, draw.randint(0, size), size * 3 // 4])]
        earlier.append(start + [draw.randrange(VOCABULARY) for _ in range(size - len(start))])
        yield earlier[-1]


def _row(draw, form, length, documents, room):
    """Each place's id, mask, position and whether it starts a document."""
    places, skips = [], form != "left" or draw.random() < 0.5
    if form in ("left", "holes", "packed and padded"):
        places += [(0, 0, 0 if skips else i, 0) for i in range(draw.choice([0, 2, 2, length // 2]) % length)]
    first = True
    while len(places) < length and (first or form == "packed" or ("packed" in form and draw.random() < 0.7)):
        left = length - len(places)
        room[0] = left if form == "dense" else draw.randint(1, left)
        for depth, token in enumerate(next(documents)):
            if form == "holes" and depth and draw.random() < 0.15:
                places.append((1, 0, 0, 0))
            places.append((token, 1, depth if skips else len(places), not first and not depth))
        first = False
    return (places + [(2, 0, 0, 0)] * length)[:length]


def rows(draw, form, count, length, documents, room):
    table = torch.tensor([_row(draw, form, length, documents, room) for _ in range(count)], dtype=torch.long)
    ids, mask, positions, starts = table.view(count, length, 4).unbind(2)
    starts[:, 0] = 1
    generator, places = torch.Generator().manual_seed(draw.getrandbits(32)), torch.arange(length)
    edges = torch.randint(-length // 2, 3 * length // 2, (count, 2), generator=generator).sort().values
    counted = (places >= edges[:, :1]) & (places <= edges[:, 1:])
    counted &= torch.rand(count, length, generator=generator) < 0.8
    if draw.random() < 0.7:  # Else padding has labels, or predicts them.
        counted &= (mask * mask.roll(1, 1) * (1 - starts)).bool()
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(~counted, -100),
        "loss_weights": torch.randn(count, length, generator=generator),
        "extras": {"mix": torch.rand(count, length, generator=generator)},
    }
    if form not in ("dense", "packed"):
        batch["attention_mask"] = mask
    if form not in ("dense", "right"):
        batch["position_ids"] = positions
    return Drawn(batch, starts.flatten().cumsum(0).view(count, length) - 1)


def drawn(seed, data_rank=0):
    """The parts of a data rank's batch. Every third seed gives several, and every fifth a teacher."""
    draw, room = random.Random(seed * 1000 + data_rank), [0]
    documents, parts = forest(draw, lambda: room[0]), []
    for part in range(3 if seed % 3 == 2 else 1):
        form, count = FORMS[(seed + seed // 6 + data_rank + part) % len(FORMS)], draw.randint(1, 7)
        parts.append(rows(draw, form, count, draw.randint(2, 24), documents, room))
        if seed % 5 == 4:
            shape = (*parts[-1].owners.shape, 5)
            teacher = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
            parts[-1].batch["extras"]["teacher"] = teacher
    return parts


def loss_fn(logits, targets, mix, teacher=None):
    soft = (
        logits.logsumexp(-1)
        if teacher is None
        else F.cross_entropy(logits[:, :5], teacher.softmax(-1), reduction="none")
    )
    return F.cross_entropy(logits, targets, reduction="none") + mix * soft


class Expected(NamedTuple):
    """Sums over a part's tokens, not yet divided."""

    loss: torch.Tensor
    tokens: int
    log_probs: torch.Tensor
    load: torch.Tensor | int
    balance: torch.Tensor | int


def expected(model, part):
    """The plain model gets each document alone, with all the padding that it was given."""
    batch, owners = part
    ids, sizes = batch["input_ids"], owners.flatten().bincount().tolist()
    mask = batch.get("attention_mask", torch.ones_like(ids))
    positions = batch.get("position_ids", torch.arange(ids.size(1)).expand_as(ids))
    *alone, there = (
        pad_sequence(x.flatten().split(sizes), batch_first=True) for x in (ids, mask, positions, ids >= 0)
    )

    def as_given(x):
        return x.view(*there.shape, -1)[there].view(*ids.shape, -1)

    routed = []
    gates = [module for name, module in model.named_modules() if name.endswith(".gate")]
    hooks = [gate.register_forward_hook(lambda _, __, found: routed.append(found)) for gate in gates]
    logits = model(alone[0], attention_mask=alone[1], position_ids=alone[2], use_cache=False).logits
    for hook in hooks:
        hook.remove()

    logits, targets = as_given(logits)[:, :-1], batch["labels"][:, 1:]
    counted = targets != -100
    extras = {key: x[:, 1:][counted] for key, x in batch["extras"].items()}
    losses = loss_fn(logits[counted], targets[counted], **extras) * batch["loss_weights"][:, 1:][counted]
    log_probs = F.pad(-F.cross_entropy(logits.detach().mT, targets, reduction="none"), (1, 0))

    loads, balance = [], 0
    for scores, _, chosen in routed:
        scores, chosen = as_given(scores), as_given(chosen)
        scores = scores.sigmoid() if model.config.model_type == "deepseek_v3" else scores.exp()
        choices = (F.one_hot(chosen, scores.size(2)).sum(2) * mask[..., None]).sum(1)
        real = mask.sum(1, keepdim=True).clamp(min=1)
        f = choices * scores.size(2) / chosen.size(2) / real
        p = (scores / scores.sum(2, keepdim=True) * mask[..., None]).sum(1) / real
        balance = balance + ((f * p).sum(1) * counted.sum(1)).sum()
        loads.append(choices.sum(0))
    return Expected(losses.sum(), int(counted.sum()), log_probs, torch.stack(loads) if loads else 0, balance)


def answers(prompts, count, prompt=12, answer=4, seed=0):
    """`count` rows for each prompt. No two prompts, and no two answers to one, start alike."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (prompts, count, prompt + answer), generator=generator)
    ids[:, :, :prompt] = ids[:, :1, :prompt].clone()
    ids[:, :, 0], ids[:, :, prompt] = torch.arange(prompts)[:, None], torch.arange(count)
    ids = ids.flatten(0, 1)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(prompt + answer) < prompt, -100)}


def packed_rows(lengths, seed=0):
    """Full rows of documents with these lengths, which share nothing."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = torch.randint(VOCABULARY, positions.shape, generator=torch.Generator().manual_seed(seed))
    ids[positions == 0] = torch.arange(sum(map(len, lengths)))
    return {"input_ids": ids, "position_ids": positions}


@contextlib.contextmanager
def uncompiled():
    """Blocks get the shapes that `compile=True` gives them, without the wait for a compiler."""
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.filterwarnings("ignore", "compile=True has no effect")
        yield
