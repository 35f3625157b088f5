"""What each segment of a model costs, for cutting it into stages."""

from torch_5d.expert.expert_formats import Form
from torch_5d.models.parts import ModelParts
from torch_5d.pipeline.expert_cost import expert_overhead, rates_of
from torch_5d.plan import Plan


def segment_costs(parts: ModelParts, top_k: int, plan: Plan, tp: int, on_cpu: bool) -> dict[int, float]:
    """A token's multiplications in the forward pass, with what experts cost besides."""
    costs = parts.costs(top_k)
    for (name, module), count in zip(parts.experts.items(), parts.expert_counts, strict=True):
        rates = rates_of(on_cpu, (plan.param_dtype or next(module.parameters()).dtype).itemsize)
        (hidden, width), held = Form.of(module).sizes(module), count * tp / (plan.ep * plan.expert_tp)
        costs[parts.segment(name)] += expert_overhead(rates, hidden, width, min(top_k, count), held)
    return costs
