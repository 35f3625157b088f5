"""Batches with the shapes of real ones: padded chats, answers to shared prompts, and packed documents.

Token ids are random, and never 0, which pads. Each function returns what a user passes to the model.
"""

import random

import torch

IGNORED = -100


def _ids(shape, vocabulary, seed):
    return torch.randint(1, vocabulary, shape, generator=torch.Generator().manual_seed(seed))


def chat(rows, length, vocabulary, seed=0, filled=0.4):
    """Log-normal rows, padded on the right to the longest, with `filled` of all places real.

    The second half of each row's tokens is its answer, which alone counts.
    """
    draw = random.Random(seed)
    weights, room = [draw.lognormvariate(0, 0.6) for _ in range(rows - 1)], (filled * rows - 1) * length
    lengths = [length, *(min(max(round(room * x / sum(weights)), 2), length) for x in weights)]
    draw.shuffle(lengths)
    places, ends = torch.arange(length), torch.tensor(lengths)[:, None]
    real = places < ends
    ids = _ids((rows, length), vocabulary, seed) * real
    labels = ids.masked_fill(~real | (places < ends // 2), IGNORED)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def answers(prompts, count, length, vocabulary, seed=0, shared=0.75):
    """`count` rows for each prompt, which is `shared` of a row. Two make preference pairs."""
    ids, prompt = _ids((prompts, count, length), vocabulary, seed), int(shared * length)
    ids[:, :, :prompt] = ids[:, :1, :prompt].clone()
    ids = ids.flatten(0, 1)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, IGNORED)}


def document_lengths(rows, length, median, seed=0, sigma=1.8):
    """Each row's, from one stream of log-normal documents, which go on from one row to the next."""
    draw, found, left = random.Random(seed), [], 0
    for _ in range(rows):
        found.append([])
        while room := length - sum(found[-1]):
            left = left or max(int(median * draw.lognormvariate(0, sigma)), 1)
            found[-1].append(min(left, room))
            left -= found[-1][-1]
    return found


def documents(rows, length, median, vocabulary, seed=0):
    """Full rows of documents, each with positions from 0."""
    lengths = document_lengths(rows, length, median, seed)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = _ids((rows, length), vocabulary, seed)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
