"""What went where, in words."""

import dataclasses

from torch.distributed.device_mesh import DeviceMesh

from torch_5d.models.parts import ENTRY
from torch_5d.plan import COMPARE_EVERY, TIMEOUT
from torch_5d.step.program import Program


def describe(program: Program, mesh: DeviceMesh) -> str:
    sizes = " x ".join(
        f"{name}={size}" for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)
    )
    plan = program.plan
    chosen = [f.name for f in dataclasses.fields(plan) if getattr(plan, f.name) != f.default]
    usual = {"ranks_per_node": mesh.size(), "timeout": TIMEOUT, "compare_every": COMPARE_EVERY}
    chosen = [name for name in chosen if getattr(plan, name) != usual.get(name)]
    lines = [
        f"{type(program.parts.model).__name__} on {mesh.size()} {mesh.device_type} ranks: {sizes}",
        "  plan: " + ", ".join(f"{name}={getattr(plan, name)}" for name in chosen),
    ]
    for stage, ranks in enumerate(program.stages.placement):
        lines.append(
            f"  stage {stage} on pp rank {' and '.join(map(str, ranks))}: {_contents(program, stage)}"
        )
    return "\n".join(lines)


def _contents(program: Program, stage: int) -> str:
    blocks, segments = program.stages.blocks(stage), program.stages.segments(stage)
    found = ["embedding"] if ENTRY in segments else []
    if blocks:
        found.append(f"blocks {blocks[0]}-{blocks[-1]}" if len(blocks) > 1 else f"block {blocks[0]}")
    if program.parts.exit in segments:
        found.append("head")
    return ", ".join(found) or "nothing"
