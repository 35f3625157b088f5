"""From a recipe and a number of ranks to the mesh's sizes and the plan."""

import math
from dataclasses import dataclass

import torch

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import fit
from torch_5d.expert.routing import Routing
from torch_5d.pipeline.schedules import registry
from torch_5d.plan import Plan, resolve
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.settings import degrees_of, plan_fields, rows_of, world_of

__all__ = ["RecipeLayout", "degrees_of", "lay_out", "world_of"]


@dataclass(frozen=True)
class RecipeLayout:
    mesh: dict[str, int]
    plan: Plan
    rows: int  # Of a step, on one data rank.

    @property
    def data_size(self) -> int:
        return self.mesh["dp_replicate"] * self.mesh["dp"]


def lay_out(recipe: Recipe, world_size: int, flag: str = "--nproc") -> RecipeLayout:
    """`flag` is the command's option for the number of ranks."""
    mesh = _mesh(recipe, world_size, flag)
    rows = rows_of(recipe, mesh["dp_replicate"] * mesh["dp"])
    fields = plan_fields(recipe, rows)
    fields |= {name: getattr(torch, x) for name, x in fields.items() if name.endswith("_dtype") and x}
    fields["routing"] = fields["routing"] and Routing(**fields["routing"])
    plan = Plan(**fields)
    # `parallelize` would raise the same errors, but only once the ranks have started.
    resolve(plan, mesh, ranks_per_node=world_size)
    if plan.schedule in registry.NAMES:
        registry.layout(plan.schedule, mesh["pp"], plan.chunks)
    return RecipeLayout(mesh, plan, rows)


def _mesh(recipe: Recipe, world_size: int, flag: str) -> dict[str, int]:
    mesh = degrees_of(recipe)
    try:
        return fit(mesh, world_size)
    except PlanError:  # Its way out speaks of arguments, and a recipe has keys.
        fixed = {name: size for name, size in mesh.items() if size != -1}
        needed, free = math.prod(fixed.values()), mesh["dp"] == -1
        product = f"{' x '.join(fixed)} = {' x '.join(map(str, fixed.values()))} = {needed}"
        working = math.ceil(world_size / needed) * needed if free else needed
        raise InputError(
            f"The recipe needs {'a multiple of ' if free else ''}{product} ranks, and the run has "
            f"{world_size}. Start {working} ({flag} {working}), or change [parallelism]."
        ) from None
