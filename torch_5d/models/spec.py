"""How a model is cut, and the registry of such descriptions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core.errors import PlanError


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Names the parts of a language model, as `model.get_submodule` would.

    Attributes:
        embedding: The `nn.Embedding` of the tokens.
        blocks: The container of the blocks, which the model calls once each, in order.
        norm: The module between the last block and the head, if there is one.
        head: The `nn.Linear` that makes the logits.
        tensor_plan: From name patterns to the styles that cut layers inside blocks.
        experts: A pattern for the modules of stacked experts.
    """

    embedding: str
    blocks: str
    norm: str | None = None
    head: str
    tensor_plan: Mapping[str, ParallelStyle] = field(default_factory=dict)
    experts: str | None = None


_REGISTERED: dict[type[nn.Module], ModelSpec] = {}


def register(model_class: type[nn.Module], spec: ModelSpec) -> None:
    """Has `parallelize` and `sharding_plan` use `spec` for this class and its subclasses."""
    if not (
        isinstance(model_class, type) and issubclass(model_class, nn.Module) and isinstance(spec, ModelSpec)
    ):
        raise PlanError(
            f"register takes a subclass of nn.Module and a ModelSpec, not a {type(model_class).__name__} "
            f"and a {type(spec).__name__}."
        )
    _REGISTERED[model_class] = spec


def registered(model: nn.Module) -> ModelSpec | None:
    return next((_REGISTERED[base] for base in type(model).__mro__ if base in _REGISTERED), None)
