"""What is badly placed in a layout, or otherwise worth knowing before it is run."""

from collections.abc import Iterator

from torch_5d.planner.cost.links import Group, Links
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.shape import ceil_div


def warnings_of(work: Workload, layout: Layout, memory_gib: float) -> Iterator[str]:
    links, hardware = Links(work.hardware, work.gpus), work.hardware
    yield from hardware.memory_warnings(memory_gib)
    if (nodes := links.nodes(Group(layout.tp, 1))) > 1:
        yield (
            f"tp={layout.tp} crosses {nodes} nodes of {hardware.gpus_per_node} GPUs, so every block waits "
            f"for the network. Keep tp to a divisor of {hardware.gpus_per_node}, and let pp or dp cross."
        )
    experts, nodes = work.shape.experts, links.nodes(layout.slice.dispatch)
    if experts and experts.max_nodes < experts.nodes != nodes > 1:
        yield (
            f"Routing has {experts.nodes} nodes of experts, but ep={layout.ep} lies on {nodes} real ones, so "
            f"its limit of {experts.max_nodes} a token is not one on real nodes. Use "
            f"ep={experts.nodes * hardware.gpus_per_node // layout.expert_tp}, or Routing(nodes={nodes})."
        )
    if work.global_batch % layout.dp:
        rows = ceil_div(work.global_batch, layout.dp)
        yield (
            f"dp={layout.dp} does not divide the {work.global_batch} sequences, so some data ranks get "
            f"{rows} and others wait. A recipe needs equal shares, as in a batch of {rows * layout.dp}."
        )
    for dimension, reason in work.shape.refused:
        if dimension == "dp" or getattr(layout, dimension) > 1:
            yield reason
