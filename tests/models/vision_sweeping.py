"""Holds an image-text-to-text type against one process under each dimension, on two ranks."""

import copy
import warnings

import torch
from transformers import AutoModelForImageTextToText

import torch_5d as t5
from tests.invariant import assert_same_gradients
from tests.models import vision_zoo
from tests.models.sweeping import ABSENT, EXACT, LAYOUTS, REFUSED, REPEATED
from torch_5d._parallelize import validate
from torch_5d.model import program_of
from torch_5d.models.analysis import repeated

# The second data rank, and the second microbatch, have no image in the first of these.
ROWS = {"padded": [[2], [1], [0], [0]], "packed": [[1, 0], [0], [1, 1], [2]]}


def references(model):
    batches = {name: vision_zoo.Documents(model, rows) for name, rows in ROWS.items()}
    return {name: (x, *x.reference(copy.deepcopy(model))) for name, x in batches.items()}


def compare(parallel, documents, loss, expected):
    parallel.zero_grad()
    found = parallel.forward_backward(documents.batch(parallel.data_rank, parallel.data_size))
    torch.testing.assert_close(found.cpu(), loss, rtol=1e-5, atol=1e-6)
    grads = t5.full_state_dict(parallel, grads=True)
    # The plain model gives no gradient to an expert that got no token.
    idle = {key: torch.zeros_like(x) for key, x in grads.items() if "expert" in key}
    assert_same_gradients(grads, idle | expected)


def _fault(parts):
    if not (parts.vision and parts.vision.modalities):
        return "Its forward takes no pixel_values"
    fault = parts.vision.modalities[0].fault
    return fault and f"Images are refused, as {fault.partition(' (')[0]}"


def refusal(model_type):
    """Why a type that has no reference is refused, if it is. Without a tiny model, the stock one is asked."""
    try:
        model = vision_zoo.build(model_type)
    except Exception:
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(vision_zoo.stock(model_type))
    try:
        return _fault(validate(model, {}, None).parts)
    except t5.PlanError as error:
        return str(error)


def judge(model, expected, dimension):
    """Returns a verdict and its reason. It raises if the model trains wrongly."""
    if dimension == "ep" and not any("expert" in name for name, _ in model.named_modules()):
        return ABSENT, ""
    with warnings.catch_warnings(action="ignore"):
        try:
            parallel = LAYOUTS[dimension].apply(copy.deepcopy(model))
        except t5.PlanError as error:
            return REFUSED, str(error)
        program = program_of(parallel)
        if fault := _fault(program.parts):
            return REFUSED, fault
        packs = program.inputs.takes_documents and program.inputs.takes_positions
        for name in ("padded", "packed")[: 1 + packs]:
            compare(parallel, *expected[name])
    if names := repeated(program.parts, {"cp": 1, "tp": 1, dimension: 2}).get(dimension):
        return REPEATED, ", ".join(names)
    return EXACT, "" if packs else "Packed rows are refused"
