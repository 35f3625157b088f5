"""All that must be known of a model before it is changed. Finding it needs no collective."""

import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch

from torch_5d.core.errors import PlanError, one_line
from torch_5d.core.names import inside
from torch_5d.core.patch import Change, patched
from torch_5d.models.adapter import ModelAdapter
from torch_5d.models.auxiliary import mirrored
from torch_5d.models.hf import lora, recurrent, trainable_tokens, whole_rows
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace.forward_trace import Setting
from torch_5d.models.trace.probe import probe
from torch_5d.models.trace.wiring import Wiring
from torch_5d.models.verify import all_blocks, alterations, movability, own_loss
from torch_5d.models.verify.derive import derive
from torch_5d.models.vision import trial as images
from torch_5d.plan import Plan


class Analysis(NamedTuple):
    adapter: ModelAdapter
    wiring: Wiring
    maskable: bool  # whether we can keep documents and padding apart
    changes: list[Change]  # which the rest takes for granted
    movable: movability.Movability


def analyse(parts: ModelParts, plan: Plan, sizes: Mapping[str, int], device: torch.device) -> Analysis:
    """Raises `PlanError` for a model or layout that would not be exact."""
    layout = sizes["cp"], sizes["tp"], plan.sequence_parallel
    alterations.check(parts, plan, sizes["tp"])
    try:
        adapter, wiring = derive(parts, device, *layout) if parts.derived else (parts.adapter(), None)
        parts.tensor.cuts(sizes["tp"])
        changes = adapter.changes() + trainable_tokens.changes(parts.model, parts.head)
        apart = mirrored(adapter.apart, parts.twins) | (parts.tensor.whole if adapter.seams else set())
        changes += whole_rows.changes(parts.model, apart)
        if parts.wrapped:
            changes += lora.skipping_absent(parts.model) + recurrent.without_whole_layers(adapter.seams)
        for name in parts.experts:
            changes += lora.expert_factors(lora.around(parts.model, name)[1])[0]
        setting = Setting(parts, adapter, plan.param_dtype, device, {})
        wide = {plan.param_dtype or x.dtype for x in parts.model.parameters()} == {torch.float32}
        tried = setting if wide or not parts.derived else setting._replace(dtype=torch.float32, alike={})
        with patched(changes):
            wiring = wiring or probe(tried)
            own_loss.check(tried, wiring)
            maskable = all_blocks.check(tried, wiring, *layout)
            movable = movability.find(tried, wiring, maskable, plan.repack)
            parts.vision = images.find(tried, wiring)
            wiring = wiring if tried is setting else probe(setting)
        return Analysis(adapter, wiring, maskable, changes + images.adopt(parts, wiring), movable)
    except Exception as error:
        if isinstance(error, PlanError) or not parts.derived:
            raise
        raise PlanError(
            f"{type(parts.core).__name__} failed when its blocks were run one at a time on token ids "
            f"alone, as pipeline stages run them: {type(error).__name__}: {one_line(error)}"
        ) from error


def repeated(parts: ModelParts, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """For tp and cp, the sublayers of a derived spec that each rank computes in full."""
    plan, found = parts.tensor, dict[str, list[str]]()
    if parts.derived and sizes["cp"] > 1:
        found["cp"] = sorted(plan.whole)
    if parts.derived and sizes["tp"] > 1:
        found["tp"] = sorted(
            n for n in plan.whole | plan.local if not any(inside(x, {n}) for x in plan.linears)
        )
    prefix = re.compile(rf"{re.escape(parts.spec.blocks)}\.\w+\.?")
    return {
        key: sorted({prefix.sub("", n) or "the block" for n in names})
        for key, names in found.items()
        if names
    }


def warn_of_repeats(parts: ModelParts, sizes: Mapping[str, int]) -> None:
    for dimension, names in repeated(parts, sizes).items():
        warnings.warn(
            f"{dimension}={sizes[dimension]} cannot divide the work of {', '.join(names)} in this model, so "
            "each rank does all of it. The result is exact, but that part saves no time or memory.",
            stacklevel=3,
        )
