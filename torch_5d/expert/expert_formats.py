"""The forms that a module of stacked experts can have.

The usual one has `gate_up_proj` [experts, 2 x width, h], `down_proj` [experts, h, width] and `act_fn`.
transformers' classes declare others.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Slot, parameter_slots
from torch_5d.core.shard_spec import ShardSpec, chunk
from torch_5d.kernels.activation import activation_name, gated_halves


@dataclass(frozen=True)
class Form:
    gated: bool
    own_gate: bool  # whether it does more than act_fn(gate) * up
    transposed: bool  # whether weights are [experts, inputs, outputs]
    biased: bool
    normed: bool  # whether each expert ends with a norm

    @classmethod
    def of(cls, module: Any) -> "Form":
        declared = vars(module)
        return cls(
            gated=declared.get("has_gate", True),
            own_gate=hf_compat.has_own_gate(module),
            transposed=declared.get("is_transposed", False),
            biased=declared.get("has_bias", False),
            normed=declared.get("has_post_expert_norm", False),
        )

    @property
    def up(self) -> str:
        return "gate_up_proj" if self.gated else "up_proj"

    def sizes(self, module: Any) -> tuple[int, int]:
        """The hidden size, and an expert's width."""
        _, first, second = module.down_proj.shape
        return (second, first) if self.transposed else (first, second)

    def activate(self, module: Any, x: Tensor) -> Tensor:
        if not self.gated:
            return module.act_fn(x)
        if self.own_gate:
            return hf_compat.apply_gate(module, x)
        if name := activation_name(module.act_fn):
            return gated_halves(x, name)
        gate, up = x.chunk(2, dim=-1)
        return module.act_fn(gate) * up


def expert_count(module: Any, name: str) -> int:
    shapes = {key: tuple(weight.shape) for key, weight in module.named_parameters()}
    form, declared = Form.of(module), "has_gate" in vars(module)
    if len(up := shapes.get(form.up, ())) == 3:
        if declared and all(shape[0] == up[0] for shape in shapes.values()):
            return up[0]
        usual = shapes == {"gate_up_proj": up, "down_proj": (up[0], up[2], up[1] / 2)}
        if usual and callable(getattr(module, "act_fn", None)) and not form.own_gate:
            return up[0]
    raise PlanError(
        f"{name} has the parameters {shapes}. A module of experts needs gate_up_proj [experts, 2 x width, "
        "hidden], down_proj [experts, hidden, width] and nothing else, and must compute act_fn(gate) * up."
    )


def cuts(module: Any, ep: int, expert_tp: int) -> dict[Slot, tuple[ShardSpec, ShardSpec | None]]:
    """Each weight's cuts over ep and expert_tp. A rank may be left with no expert."""
    form = Form.of(module)
    inputs, outputs = (1, 2) if form.transposed else (2, 1)
    experts, width = len(module.down_proj), module.down_proj.size(inputs)
    if expert_tp > 1 and (form.own_gate or form.biased or form.normed):
        raise PlanError(
            f"expert_tp={expert_tp} cannot cut a {type(module).__name__}, which has biases, a norm or a gate "
            "of its own. Use expert_tp=1, and a larger ep."
        )
    if not chunk(width, expert_tp, expert_tp - 1):
        raise PlanError(
            f"expert_tp={expert_tp} is too many for experts of width {width}. Use a divisor of it."
        )
    spread_out = ShardSpec(0, tuple((chunk(experts, ep, rank),) for rank in range(ep)))
    own = [chunk(width, expert_tp, rank) for rank in range(expert_tp)]
    up = tuple((r, range(width + r.start, width + r.stop))[: 1 + form.gated] for r in own)
    within = {form.up: ShardSpec(outputs, up), "down_proj": ShardSpec(inputs, tuple((r,) for r in own))}
    return {slot: (spread_out, within.get(name)) for name, slot, _ in parameter_slots(module)}
