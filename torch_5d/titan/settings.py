"""The keys of `[torch_5d]` that the plug-in honours."""

from dataclasses import asdict, field, make_dataclass
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.config.options import HELP, KINDS, PlanOptions
from torch_5d.context.tokens import Tokens
from torch_5d.core import mesh
from torch_5d.core.errors import PlanError
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.reader import KEYS
from torch_5d.recipe.values import checked

OPTIONS = ("context", "ranks_per_node", "chunks", "stage_layers", "schedule_depth", "schedule_memory")
ROUTING = {
    "routing_nodes": (int, "groups of neighbouring experts; by default the model's own"),
    "routing_max_nodes": (int, "how many of those groups a token may reach"),
    "balance_loss": (float, "the weight of the per-sequence balance loss"),
    "bias_rate": (float, "the step of the balancing bias; by default the model's own"),
}
_PARSED: dict[str, Any] = {"int": int, "float": float, "list": list[int], "str": str}


def _fields() -> list[tuple[str, Any, Any]]:
    """With the plain types and the help that torchtitan's parser reads."""
    keys = {name: (_PARSED[KINDS[name].reads], HELP[name]) for name in OPTIONS} | ROUTING
    return [
        (name, kind | None, field(default=getattr(PlanOptions, name, None), metadata={"help": meaning}))
        for name, (kind, meaning) in keys.items()
    ]


_Keys: Any = make_dataclass("_Keys", _fields())


class Settings(_Keys):
    """torch-5d's ring, dispatch and schedules."""

    def check(self) -> None:
        for key, value in ((f"torch_5d.{name}", x) for name, x in asdict(self).items() if x is not None):
            try:
                checked(key, list(value) if isinstance(value, tuple) else value, KEYS[key])
            except InputError as error:
                raise PlanError(str(error)) from None

    @property
    def node(self) -> int:
        return self.ranks_per_node or mesh.ranks_per_node()

    def tokens(self, group: ProcessGroup | None, length: int, documents: Tensor | None = None) -> Tokens:
        return Tokens(group, length, documents=documents, transport=self.context, ranks_per_node=self.node)
