"""Holds a model type against one process under each dimension, on two ranks."""

import collections
import copy
import itertools
import warnings

import torch

import torch_5d as t5
from tests import tiny
from tests.invariant import Layout, assert_same_gradients, plain_loss, share
from torch_5d.model import program_of
from torch_5d.models.analysis import repeated

LAYOUTS = {
    "dp": Layout(zero=3),
    "tp": Layout(tp=2),
    "cp": Layout(cp=2),
    "ep": Layout(ep=2, zero=1),
    "pp": Layout(pp=2, schedule="zb-v", microbatches=2),
}
EXACT, REPEATED, REFUSED, ABSENT = "exact", "exact, with repeated work", "refused", "no experts"


def alone(batch):
    """A packed batch's documents, as batches of those that have one length."""
    found = collections.defaultdict(list)
    for row, positions in enumerate(batch["position_ids"]):
        starts = [*(positions == 0).nonzero()[:, 0].tolist(), len(positions)]
        for start, stop in itertools.pairwise(starts):
            found[stop - start].append({key: x[row, start:stop] for key, x in batch.items()})
    return [{key: torch.stack([x[key] for x in alike]) for key in batch} for alike in found.values()]


def _batches():
    """Each batch, and the same for the plain model, which gets a row for each document."""
    ids = 3 + tiny.batch(1, rows=4, length=13, vocabulary=80)["input_ids"]
    ids[[1, 3], :6] = ids[0, :6]  # Prefixes for repacking to share.
    full = {"input_ids": ids[:, :11], "labels": tiny.batch(0, rows=4, length=11, vocabulary=80)["labels"]}
    padded = tiny.padded() | {"input_ids": ids}
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(13 - n)]) for n in (8, 8, 2, 2)])
    packed = {"input_ids": ids, "position_ids": positions}
    return {"full": (full, full), "padded": (padded, padded), "packed": (packed, alone(packed))}


def references(model):
    found, model = {}, copy.deepcopy(model)  # Some models keep what they last computed.
    for name, (batch, plain) in _batches().items():
        model.zero_grad()
        loss = plain_loss(model, plain)
        loss.backward()
        grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        found[name] = batch, loss.detach(), grads
    return found


def _compare(parallel, batch, loss, expected):
    parallel.zero_grad()
    torch.testing.assert_close(parallel.forward_backward(share(batch, parallel)), loss, rtol=1e-5, atol=1e-6)
    grads = t5.full_state_dict(parallel, grads=True)
    # The plain model gives no gradient to an expert that got no token.
    assert_same_gradients(grads, {key: torch.zeros_like(x) for key, x in grads.items()} | expected)


def judge(model, expected, dimension, packed=None):
    """A verdict and its reason. It raises if the model trains wrongly. `packed` notes if that batch ran."""
    if dimension == "ep" and not any("expert" in name for name, _ in model.named_modules()):
        return ABSENT, ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            parallel = LAYOUTS[dimension].apply(copy.deepcopy(model))
        except t5.PlanError as error:
            return REFUSED, str(error)
        program = program_of(parallel)
        limits = program.inputs
        takes = {"packed": limits.takes_documents and limits.takes_positions, "padded": limits.takes_padding}
        if packed is not None:
            packed.append(takes["packed"])
        for name, reference in expected.items():
            if takes.get(name, True):
                _compare(parallel, *reference)
    names = repeated(program.parts, {"cp": 1, "tp": 1, dimension: 2}).get(dimension)
    return (REPEATED, ", ".join(names)) if names else (EXACT, "")
