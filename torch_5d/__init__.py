"""Train one unmodified model over five kinds of parallelism at once."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_5d.core.versions import require

if TYPE_CHECKING:
    from torch_5d import context, pipeline, planner, tensor, testing, trainers
    from torch_5d._parallelize import parallelize
    from torch_5d.checkpoint.loading import load
    from torch_5d.checkpoint.saving import save
    from torch_5d.context import ring_attention
    from torch_5d.core.comm.rank_errors import RankError
    from torch_5d.core.errors import PlanError
    from torch_5d.core.mesh import init_mesh
    from torch_5d.expert.routing import Router, Routing
    from torch_5d.expert.style import ExpertParallel
    from torch_5d.export.folder import export_hf
    from torch_5d.export.stream import stream_weights
    from torch_5d.models.auxiliary import AuxiliaryLoss
    from torch_5d.models.sharding_plan import sharding_plan
    from torch_5d.models.spec import ModelSpec, register
    from torch_5d.optim.muon import Muon
    from torch_5d.optim.offloaded import BF16AdamW, OffloadedAdamW
    from torch_5d.plan import Plan
    from torch_5d.weights.add_mtp import add_mtp
    from torch_5d.weights.errors import CheckpointError
    from torch_5d.weights.state_dict import full_state_dict

__all__ = [
    "AuxiliaryLoss",
    "BF16AdamW",
    "CheckpointError",
    "ExpertParallel",
    "ModelSpec",
    "Muon",
    "OffloadedAdamW",
    "Plan",
    "PlanError",
    "RankError",
    "Router",
    "Routing",
    "add_mtp",
    "context",
    "export_hf",
    "full_state_dict",
    "init_mesh",
    "load",
    "parallelize",
    "pipeline",
    "planner",
    "register",
    "ring_attention",
    "save",
    "sharding_plan",
    "stream_weights",
    "tensor",
    "testing",
    "trainers",
]

# Loaded on first use, so that a command that needs no torch does not wait seconds for it.
_HOMES = {
    "AuxiliaryLoss": "models.auxiliary",
    "add_mtp": "weights.add_mtp",
    "CheckpointError": "weights.errors",
    "Muon": "optim.muon",
    "OffloadedAdamW": "optim.offloaded",
    "BF16AdamW": "optim.offloaded",
    "export_hf": "export.folder",
    "stream_weights": "export.stream",
    "load": "checkpoint.loading",
    "save": "checkpoint.saving",
    "ExpertParallel": "expert.style",
    "RankError": "core.comm.rank_errors",
    "Router": "expert.routing",
    "Routing": "expert.routing",
    "ModelSpec": "models.spec",
    "Plan": "plan",
    "PlanError": "core.errors",
    "full_state_dict": "weights.state_dict",
    "init_mesh": "core.mesh",
    "parallelize": "_parallelize",
    "register": "models.spec",
    "ring_attention": "context",
    "sharding_plan": "models.sharding_plan",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torch_5d' has no attribute {name!r}")
    require("torch")
    module = importlib.import_module(f"torch_5d.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
