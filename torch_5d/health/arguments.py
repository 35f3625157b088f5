"""What all ranks must pass alike to `parallelize`."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.comm.consistency import assert_same_on_all_ranks
from torch_5d.core.comm.rank_errors import has_peers
from torch_5d.plan import Plan

# Where a config came from, which may differ between machines.
_INCIDENTAL = ("_", "transformers_version", "name_or_path")


def same_everywhere(
    model: Any, mesh: Any, plan: Any, weights: Any
) -> contextlib.AbstractContextManager[None]:
    """Around the checks of `parallelize`: different arguments, or an error on any rank, raise on all."""
    if not has_peers():
        return contextlib.nullcontext()
    plan = Plan() if plan is None else plan
    facts = _of_mesh(mesh) | _of_plan(plan) | {"weights=": "absent" if weights is None else "given"}
    facts |= _of_model(model, loaded=weights is not None)
    return assert_same_on_all_ranks("parallelize", facts, plan.timeout if isinstance(plan, Plan) else None)


def _of_mesh(mesh: Any) -> dict[str, str]:
    if not isinstance(mesh, DeviceMesh):
        return {"mesh": f"a {type(mesh).__name__}"}
    names = mesh.mesh_dim_names or range(mesh.ndim)
    sizes = " x ".join(f"{name}={size}" for name, size in zip(names, mesh.shape, strict=True) if size > 1)
    order = hashlib.sha256(str(mesh.mesh.flatten().tolist()).encode()).hexdigest()[:8]
    return {"the mesh": sizes, "the mesh's device": mesh.device_type, "the mesh's order of ranks": order}


def _of_plan(plan: Any) -> dict[str, str]:
    if not isinstance(plan, Plan):
        return {"plan": f"a {type(plan).__name__}"}
    facts = {f"plan.{field.name}": repr(getattr(plan, field.name)) for field in dataclasses.fields(plan)}
    if plan.schedule and plan.schedule.lower().endswith(".csv"):
        with contextlib.suppress(OSError):  # The table counts, and not where each machine keeps it.
            table = Path(plan.schedule).read_bytes().split()
            facts["plan.schedule"] = f"the table {hashlib.sha256(b' '.join(table)).hexdigest()[:8]}"
    return facts


def _of_model(model: Any, loaded: bool) -> dict[str, str]:
    facts = {"the model": f"a {type(model).__name__}"}
    if not isinstance(model, nn.Module):
        return facts
    config: Any = getattr(model, "config", None)
    for key, value in config.to_dict().items() if hasattr(config, "to_dict") else ():
        if not str(key).startswith(_INCIDENTAL) and not isinstance(value, dict):
            with contextlib.suppress(TypeError, ValueError):
                facts[f"config.{key}"] = json.dumps(value)[:200]
    for name, p in model.named_parameters():
        traits = [str(list(p.shape)), str(p.dtype).removeprefix("torch.")]
        traits += ["frozen"] * (not p.requires_grad) + ["meta"] * (p.is_meta and not loaded)
        facts[name] = " ".join(traits)
    return facts
