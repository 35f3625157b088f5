"""Blocks that leave keys and values in a mapping for later ones, as the small Gemmas' do.

Stages pass on only what blocks return, as [batch, sequence, ...]. So such a block becomes a function of that
form, which takes the states so far and returns its own too, and its stub translates for the model's forward.
"""

from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.patch import Change

KEYWORD, TRANSLATOR = "shared_kv_states", "translates_calls"
_BY_HEAD, _BY_TOKEN = "is_shared_state", "laid_out_by_token"


class SharedStates:
    """Holds [b, s, heads, size]. Attention reads and writes [b, heads, s, size]."""

    def __init__(self, states: dict[str, tuple[Tensor, ...]]) -> None:
        self.states = states

    def __getitem__(self, key: str) -> tuple[Tensor, ...]:
        return tuple(x.transpose(1, 2) for x in self.states[key])

    def __setitem__(self, key: str, tensors: tuple[Tensor, ...]) -> None:
        self.states[key] = tuple(x.transpose(1, 2).contiguous() for x in tensors)


compat.register_tree(SharedStates, lambda x: ([dict(x.states)], None), lambda xs, _: SharedStates(*xs))


def is_shared(x: Any) -> bool:
    """Under tp it has the rank's KV heads, for all the tokens of its tensor group."""
    return isinstance(x, Tensor) and _BY_HEAD in vars(x)


def changes(model: nn.Module) -> list[Change]:
    found: list[Change] = []
    for stack in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        sharing = [vars(x).get("is_kv_shared_layer") for block in stack for x in block.children()]
        # Gemma 3n has several residual streams, along the first dimension.
        streams = any(hasattr(block, "altup") for block in stack)
        for block in stack if streams or any(sharing) else ():
            found.append((vars(block), "forward", partial(_as_function, block.forward, streams)))
            found.append((vars(block), TRANSLATOR, partial(_translated, streams)))
    return found


def _as_function(
    inner: Callable[..., Tensor], streams: bool, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    given = kwargs.pop(KEYWORD)
    shared = SharedStates(dict(given))
    hidden = inner(hidden.movedim(2, 0) if streams else hidden, *args, **kwargs, **{KEYWORD: shared})
    written = {key: x for key, x in shared.states.items() if x is not given.get(key)}
    return hidden.movedim(0, 2).contiguous() if streams else hidden, written


def _translated(
    streams: bool, block: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    mapping: UserDict[str, Any] = kwargs.pop(KEYWORD)
    if streams:
        hidden = vars(hidden)[_BY_TOKEN] if _BY_TOKEN in vars(hidden) else hidden.movedim(0, 2)
    hidden, written = block(hidden, *args, **kwargs, **{KEYWORD: dict(mapping)})
    mapping.update(written)
    for x in compat.flatten(written)[0]:
        vars(x)[_BY_HEAD] = True
    if not streams:
        return hidden
    theirs = hidden.movedim(2, 0)
    vars(theirs)[_BY_TOKEN] = hidden
    return theirs
