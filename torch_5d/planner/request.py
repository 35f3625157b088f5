"""From a user's arguments and a recipe's keys to a workload and its pins."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch_5d.config.hardware import DTYPE_BYTES, Hardware
from torch_5d.config.options import TRANSPORTS
from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline.schedules import registry
from torch_5d.planner import documents, families
from torch_5d.planner.documents import DocumentLengths
from torch_5d.planner.layout import RESIDENT, Workload
from torch_5d.planner.search.pins import MAX_GPUS, MAX_ROW, Pins, require
from torch_5d.planner.search.space import Space
from torch_5d.planner.subject import PlanSubject
from torch_5d.recipe import settings
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe

DEFAULT_GPU = "h100"
_LIMITS = {"gpus": MAX_GPUS, "seq_len": MAX_ROW, "global_batch": 2**24}
_CUTS = ("stage_layers", "schedule_depth", "schedule_memory")

Values = dict[str, Any]


def resolve(subject: PlanSubject, given: Mapping[str, Any], search: bool) -> tuple[Workload, Pins]:
    """`given` lies over the recipe, whose layout is pinned unless `search`, or the sizes rule it out."""
    resized = any(given.get(key) is not None for key in _LIMITS)
    if subject.recipe and resized and not search:
        with contextlib.suppress(PlanError):
            work, pins = _resolve(subject, given, search=False)
            Space(work, pins)
            if given.get("dp") or not work.global_batch % (pins.dp or 1):
                return work, pins
        search = True
    return _resolve(subject, given, search)


def _resolve(subject: PlanSubject, given: Mapping[str, Any], search: bool) -> tuple[Workload, Pins]:
    values, shape = {key: value for key, value in given.items() if value is not None}, subject.shape
    for key in _LIMITS.keys() & values.keys():
        require(key, values[key], 1, _LIMITS[key])
    Pins(**_only(values, Pins))
    if recipe := subject.recipe:
        try:
            values = _of_recipe(recipe, values, search) | values
        except InputError as error:
            raise PlanError(str(error)) from None
        if shape.experts and (nodes := (routing := values.get("routing") or {}).get("nodes")):
            experts = families.routed(shape.experts, nodes, routing.get("max_nodes", nodes))
            shape = dataclasses.replace(shape, experts=experts)
    if missing := [key for key in _LIMITS if key not in values]:
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in missing)
        raise PlanError(f"A model needs {flags}. Only a recipe has its own.")
    require("gpus", values["gpus"], 1, MAX_GPUS)
    gpu = values.get("gpu") or DEFAULT_GPU
    hardware = gpu if isinstance(gpu, Hardware) else Hardware.load(gpu)
    values["param_dtype"] = str(values.get("param_dtype", hardware.dtype)).removeprefix("torch.")
    for key, choices in (("param_dtype", tuple(DTYPE_BYTES)), ("context", TRANSPORTS)):
        if values.get(key, choices[0]) not in choices:
            raise PlanError(f"There is no {key}={values[key]!r:.60}. {suggest(str(values[key]), choices)}")
    return Workload(shape=shape, hardware=hardware, **_only(values, Workload) | RESIDENT), Pins(
        **_only(values, Pins)
    )


def with_documents(
    work: Workload, subject: PlanSubject, lengths: Sequence[int] | None
) -> tuple[Workload, list[str]]:
    """And a warning, if the recipe's files cannot be read: a plan does not need them."""
    if lengths is not None:
        return dataclasses.replace(
            work, packed=True, documents=DocumentLengths.packed(lengths, work.seq_len)
        ), []
    if subject.recipe is None or not documents.is_at_hand(subject.recipe):
        return work, []
    try:
        return dataclasses.replace(work, documents=documents.of_recipe(subject.recipe, work.seq_len)), []
    except (InputError, PlanError, ModuleNotFoundError) as error:
        return work, [f"Each row is priced as one document, since the data cannot be read. {error}"]


def _only(values: Values, kind: Any) -> Values:
    return {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}


def _of_recipe(recipe: Recipe, given: Values, search: bool) -> Values:
    training, mesh = recipe.training, settings.degrees_of(recipe)
    gpus = given.get("gpus", settings.world_of(recipe))
    cut = math.prod(given.get(name, mesh[name]) for name in ("pp", "cp", "tp"))
    dp = given.get("dp", max(gpus // cut, 1))
    batch = training.local_batch_size * dp if training.global_batch_size == -1 else training.global_batch_size
    rows = -(-given.get("global_batch", batch) // dp)
    plan = settings.plan_fields(recipe, rows)
    values = {key: value for key, value in plan.items() if key not in (*vars(Pins()), *_CUTS)}
    values |= {"gpus": gpus, "gpu": recipe.torch_5d.gpu, "seq_len": training.seq_len, "global_batch": batch}
    values |= {"dtype": training.dtype, "whole_logits": recipe.torch_5d.z_loss > 0}
    values |= {key: getattr(recipe.torch_5d, key) for key in ("offload_optimizer", "moments_dtype")}
    values["muon"] = recipe.optimizer.name == "Muon"
    values["packed"] = recipe.torch_5d.packing is not False
    if search:
        return values
    values |= {key: mesh[key] for key in ("pp", "cp", "tp", "dp_replicate")}
    values |= {key: plan[key] for key in ("ep", "expert_tp", "recompute", *RESIDENT)}
    values["zero"] = plan["zero"] if plan["zero"] is not None else 1 if given.get("pp", mesh["pp"]) > 1 else 3
    values["micro_batch"] = -(-rows // plan["microbatches"])
    return values | ({"dp": dp} if gpus % cut == 0 else {}) | _pipeline(plan, mesh["pp"], given)


def _pipeline(plan: Values, pp: int, given: Values) -> Values:
    """The recipe's schedule and stages, as far as the other pins leave them any meaning."""
    schedule, layers = plan.get("schedule", "1f1b"), plan.get("stage_layers")
    if given.get("pp", pp) != pp or given.get("schedule", schedule) != schedule:
        return {}
    if schedule not in registry.NAMES:
        raise PlanError(f"The planner takes a schedule by name, not {schedule}. Use --schedule, or --search.")
    chunks = plan.get("chunks") or (
        len(layers) // pp if layers and registry.SCHEDULES[schedule].any_chunks else None
    )
    chunks = sum(0 in holders for holders in registry.layout(schedule, pp, chunks))
    if given.get("chunks", chunks) != chunks:
        return {}
    return {"schedule": schedule, "chunks": chunks} | {key: plan.get(key) for key in _CUTS}
