"""Modules that add a loss of their own, and the blocks inside them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside
from torch_5d.tensor.sliced import Slices


class LossContext(Protocol):
    """What an `AuxiliaryLoss` may ask of the model. Tensors are [tokens, ...], for this rank's tokens."""

    @property
    def extras(self) -> Mapping[str, Tensor]:
        """The batch's, each at the token that predicts its label, as a `loss_fn` gets them."""

    def embeddings(self, ahead: int) -> Tensor:
        """Those of the tokens `ahead` places later, and zeros past the end of a document."""

    def run_block(self, block: nn.Module, x: Tensor) -> Tensor:
        """Calls a block that is built like one of the model's, with that one's mask and positions."""

    def add_cross_entropy(self, x: Tensor, ahead: int, weight: float) -> None:
        """Has the model's head predict from `x` what the token `ahead` places later predicts."""


class AuxiliaryLoss(nn.Module):
    """A part of a model that adds to its training loss. The model's own forward does not call it.

    The last stage calls it on the head's input. It must treat each token alone, but for `run_block`.
    """

    uses_embeddings = False  # If it does, the last stage gets a copy of the embedding.
    head_passes = 0  # its calls of `add_cross_entropy`, for balancing the stages

    def forward(self, hidden: Tensor, context: LossContext) -> Tensor | None:
        """[tokens, h] -> a loss for each token, or None. It counts where the token's label does."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(hidden, context).")


def find(model: nn.Module, blocks: str) -> dict[str, AuxiliaryLoss]:
    found = {name: x for name, x in model.named_modules() if isinstance(x, AuxiliaryLoss)}
    metrics = {"balance": "the routers"}
    for name in found:
        if inside(name, {blocks, *found}):
            raise PlanError(
                f"{name} is an AuxiliaryLoss inside a block or another one. Make it a module of the model."
            )
        if (other := metrics.setdefault(name.rpartition(".")[2], name)) != name:
            raise PlanError(f"{name} and {other} would both report {metric_of(name)}. Rename one.")
    return found


def metric_of(name: str) -> str:
    return f"{name.rpartition('.')[2]}_loss"


def twins(losses: Mapping[str, nn.Module], blocks: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each block inside the `losses`, the model's block that it is most like: the last, if several are.

    It is cut as that one is, and called with its arguments, so what was verified holds for it too.
    """
    found, kinds = {}, {type(block) for block in blocks.values()}
    for name, module in (item for prefix, x in losses.items() for item in x.named_modules(prefix=prefix)):
        if type(module) in kinds:
            build, settings = _build(module), _settings(module)
            alike = [key for key, block in reversed(list(blocks.items())) if _build(block) == build]
            if not alike:
                raise PlanError(
                    f"{name} has other layers or sizes than any of the model's blocks, so it cannot be cut "
                    "as they are. Build it like one of them."
                )
            found[name] = max(alike, key=lambda key: len(settings & _settings(blocks[key])))
    return found


def _build(block: nn.Module) -> list[Any]:
    return [*map(type, block.modules()), *((name, x.shape) for name, x in block.named_parameters())]


def _settings(block: nn.Module) -> set[tuple[str, str, Any]]:
    tables = ((name, vars(module)) for name, module in block.named_modules())
    plain = bool | int | float | str | None
    return {(name, key, x) for name, table in tables for key, x in table.items() if isinstance(x, plain)}


def mirrored(names: Any, twins: Mapping[str, str]) -> Any:
    """A dict or set of names, with those within each block's twin repeated for that block."""

    def moved(x: Any, block: str) -> Any:
        if isinstance(x, Slices):
            return x.renamed(partial(moved, block=block))
        within = isinstance(x, str) and f"{x}.".startswith(f"{twins[block]}.")
        return block + x.removeprefix(twins[block]) if within else x

    if isinstance(names, set):
        return names | {moved(name, block) for name in names for block in twins}
    pairs = ((name, moved(name, block), moved(x, block)) for block in twins for name, x in names.items())
    return names | {new: x for name, new, x in pairs if new != name}
