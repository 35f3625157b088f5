"""The keys of `[torch_5d]` that the plug-in honours."""

from dataclasses import dataclass, fields

from torch_5d.config.options import Transport
from torch_5d.core.errors import PlanError
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.reader import KEYS
from torch_5d.recipe.values import checked


@dataclass
class Settings:
    """torch-5d's ring, dispatch and schedules."""

    context: Transport = "ring"
    """How keys and values travel under context parallelism."""
    ranks_per_node: int | None = None
    """For dispatch and ulysses-ring. By default torchrun's."""
    routing_nodes: int | None = None
    """Groups of neighbouring experts. By default the model's own."""
    routing_max_nodes: int | None = None
    """How many of those groups a token may reach."""
    balance_loss: float | None = None
    """The weight of the per-sequence balance loss."""
    bias_rate: float | None = None
    """The step of the balancing bias. By default the model's own."""
    chunks: int | None = None
    """Stages on a pipeline rank."""
    stage_layers: list[int] | None = None
    """Blocks in each stage."""
    schedule_depth: int | None = None
    """Microbatches in a round of the schedule interleaved."""
    schedule_memory: float | None = None
    """The most activations that a pipeline rank may hold."""

    def check(self) -> None:
        for field in fields(self):
            key, value = f"torch_5d.{field.name}", getattr(self, field.name)
            try:
                if value is not None:
                    checked(key, list(value) if isinstance(value, tuple) else value, KEYS[key])
            except InputError as error:
                raise PlanError(str(error)) from None
