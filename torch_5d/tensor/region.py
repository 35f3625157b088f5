"""The way into a module whose layers are cut."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_5d.core.comm.autograd_collectives import AutogradCollective


class RegionForward:
    """Takes the place of a module's `forward`, and passes its first tensor through `enter`."""

    def __init__(self, inner: Callable[..., Any], enter: AutogradCollective) -> None:
        self.inner, self.enter = inner, enter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))

        def inner(whole: Tensor) -> Any:
            given = (whole if value is x else value for value in args)
            return self.inner(
                *given, **{key: whole if value is x else value for key, value in kwargs.items()}
            )

        return self.through(x, inner)

    def through(self, x: Tensor, inner: Callable[[Tensor], Any]) -> Any:
        return inner(self.enter(x))
