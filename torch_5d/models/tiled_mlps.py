"""Finds the MLPs that treat each token alone, and has them run long rows in tiles."""

import dis
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_5d.core import hf_compat, hook_reach, tile_sizes
from torch_5d.core.hook_reach import HookReach
from torch_5d.core.names import inside
from torch_5d.core.patch import Change, home
from torch_5d.core.tiles import TokenTiles
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan

_ELEMENTWISE = {"F", "torch", "nn", "functional", "silu", "gelu", "relu", "sigmoid", "tanh", "chunk"}
_NOT_BY_TOKEN = {"BINARY_SUBSCR", "STORE_SUBSCR", "BUILD_SLICE", "BINARY_SLICE", "STORE_SLICE", "BUILD_TUPLE"}
_BY_TOKEN = ("torch.nn.modules.activation", "torch.nn.modules.dropout", "peft.")
_ACROSS_TOKENS = nn.MultiheadAttention, nn.Softmax2d  # torch files them with its activations
_IN_TILES = "in_tiles"  # on each module inside a tiled MLP


class FoundMLP(NamedTuple):
    module: nn.Module
    width: int  # on this rank, for each token that it is given
    added: bool


def find(parts: ModelParts, plan: Plan, tp: int, stock: bool) -> list[FoundMLP]:
    """Call it before any forward is replaced. `stock` says that the blocks are a known family's own."""
    found, tensor = [], parts.tensor
    for path, block in parts.blocks.items():
        for name, module in block.named_modules(prefix=path):
            width = _width(module) if name != path else None
            if width and not (tensor.is_gathered(name) or inside(name, tensor.regions.keys() - {name})):
                cut = name in tensor.regions and not plan.sequence_parallel
                found.append(FoundMLP(module, width // tp if cut else width, is_added(parts, name, stock)))
    return found


def is_added(parts: ModelParts, name: str, stock: bool) -> bool:
    """Whether a block only adds the result of its MLP or experts `name` to its own."""
    return stock and inside(name, parts.blocks) and parts.core.config.model_type in tile_sizes.ADDING_FAMILIES


def reach_of_hooks(parts: ModelParts, hooked: Iterable[str]) -> HookReach:
    """`hooked` are the names of their modules."""

    def of(name: str) -> HookReach:
        if _IN_TILES in vars(parts.model.get_submodule(name)):
            return HookReach.MLP_LAYERS
        return (
            HookReach.BLOCKS
            if name in parts.blocks or inside(name, parts.blocks)
            else HookReach.OUTSIDE_BLOCKS
        )

    return max(map(of, hooked), default=HookReach.NONE)


def _is_linear(module: Any) -> bool:
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "Conv1D"


def _width(module: nn.Module) -> int | None:
    """An MLP's, or None unless its forward only calls linear layers and element-wise functions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    children = dict(module.named_children())
    if code is None or code.co_argcount != 2 or not set(code.co_names) <= children.keys() | _ELEMENTWISE:
        return None
    if any(x.opname in _NOT_BY_TOKEN or x.argrepr in ("[]", "@") for x in dis.get_instructions(code)):
        return None
    if any("forward" in vars(x) for x in module.modules()) or not all(map(_by_token, children.values())):
        return None
    if "chunk" in code.co_names and -1 not in code.co_consts:  # A tile has fewer dimensions.
        return None
    layers = [x for name, x in module.named_modules() if _is_linear(x) and "lora_" not in name]
    if not all(
        isinstance(x.weight, nn.Parameter) for x in layers
    ):  # A hook would make it anew for each tile.
        return None
    shapes = [tuple(x.weight.shape)[:: -1 if isinstance(x, nn.Linear) else 1] for x in layers]  # (in, out)
    # The first layers take the hidden size, and one gives it back.
    if len(shapes) not in (2, 3) or [out for size, out in shapes if size != shapes[0][0]] != [shapes[0][0]]:
        return None
    return max(map(max, shapes)) // (1 + ("chunk" in code.co_names))


def _by_token(module: nn.Module) -> bool:
    """An activation with a `dim`, as a softmax has, may look at other tokens."""
    plain = _is_linear(module) or type(module) in (nn.Identity, nn.ModuleDict, nn.ParameterDict)
    libraries = {name for name, _ in hf_compat.ACTIVATIONS}
    known = home(type(module).forward).startswith((*_BY_TOKEN, *libraries))
    mixes = hasattr(module, "dim") or isinstance(module, _ACROSS_TOKENS)
    return (plain or (known and not mixes)) and all(map(_by_token, module.children()))


class TiledMLP:
    """Takes the place of an MLP's `forward`, around its tensor-parallel collectives."""

    def __init__(self, found: FoundMLP, recomputed: bool) -> None:
        self.module, self.inner = found.module, found.module.forward
        self.tiles = TokenTiles(self.inner, found.width, recomputed, found.added)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not self.tiles.suit(args[0].numel() // args[0].size(-1), args[0]):
            return self.inner(*args, **kwargs)
        (x,) = args
        if hook_reach.includes(HookReach.MLP_LAYERS):  # Such a hook expects all tokens at once.
            return self.inner(x)
        return self.tiles.run([x.reshape(-1, x.size(-1))], list(self.module.parameters())).view(x.shape)


def changes(found: Sequence[FoundMLP], plan: Plan) -> list[Change]:
    marks: list[Change] = [
        (vars(x), _IN_TILES, True) for mlp in found for x in list(mlp.module.modules())[1:]
    ]
    return marks + [(vars(mlp.module), "forward", TiledMLP(mlp, plan.recompute == "full")) for mlp in found]
