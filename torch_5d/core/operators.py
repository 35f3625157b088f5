"""Autograd functions that a compiled block holds as `torch.library` operators.

Dynamo cannot trace a collective, a shape that depends on data or a deferred weight gradient, and it
compiles anew for each Python object that it has to guard. So it sees an `Operator` as one opaque call
each way, and the operator's state as a tensor input: a *handle*, whose storage carries the object.

A block's operators pass a *token* from one to the next, and its gradient back. The compiler can then
neither drop one nor reorder two, so collectives keep the program's order on all ranks.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_5d.core import compat

Options = Sequence[bool | int | float]

LIBRARY = torch.library.Library("torch_5d", "FRAGMENT")
DEFINED: dict[str, Any] = {}  # every `OpOverload` that `define` has made
_CLASSES: dict[str, type["Operator"]] = {}
# In a graph, autograd's hooks do not see what waits on a `ctx`. This packs it, and its result unpacks it.
PACKING: ContextVar[Callable[[Tensor], Callable[[], Tensor]]] = ContextVar(
    "packing", default=lambda x: lambda: x
)


def new_token() -> Tensor:
    return torch.zeros(1, dtype=torch.float32, device="cpu")


_TOKENS = new_token(), new_token()


def next_token(token: Tensor | None) -> Tensor:
    """At run time, a token that carries nothing. An operator may not return its input."""
    return _TOKENS[token is _TOKENS[0]]


def carrying(state: object) -> Tensor:
    """A tensor from which, and from any alias of which, `carried` gets `state`."""
    tensor = _TOKENS[0].clone()
    tensor.untyped_storage().state = state  # type: ignore[attr-defined]
    return tensor


def carried(tensor: Tensor) -> Any:
    return tensor.untyped_storage().state  # type: ignore[attr-defined]


def handle(owner: object) -> Tensor:
    """A tensor that stands for `owner`, and does not keep it alive. Make it outside compiled code."""
    return carrying(weakref.ref(owner))


def owner_of(handle: Tensor) -> Any:
    return carried(handle)()


class _Chain:
    """Set only while Dynamo traces a block, so no two threads share it."""

    token: Tensor | None = None
    last: Tensor | None = None  # the token of the last operator that has work to do in the forward pass
    selective = False  # whether the block is under selective recomputation


chain = _Chain()


def applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _packed(x: Tensor) -> Tensor:
    """Inductor asserts a result's strides and alignment."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator for any device, with no autograd formula. It may keep its inputs and outputs."""
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"torch_5d::{name}", fake, lib=LIBRARY)
    op = DEFINED[name] = getattr(torch.ops.torch_5d, name).default
    # What Inductor's code calls. Unless a mode wants to see the operator, the dispatcher only takes time.
    op.kernel = lambda *args: (op if compat.is_under_a_mode() else run)(*args)
    return op


class Operator:
    """A subclass is written as an autograd function, and called by `run(owner, options, *tensors)`.

        forward(ctx, owner, options, *tensors) -> a tuple of new tensors
        backward(ctx, *grads) -> (None, None, a gradient or None for each tensor)

    Neither is ever traced. `forward` runs on the caller's thread, so it may read context variables, draw
    random numbers and put anything on `ctx`. `backward` may run on another thread, and has only `ctx`.
    Compiled, outputs and gradients are made contiguous, and selective recomputation never repeats
    `forward`. Uncompiled it does, so pass what is dear through `replay.remember`. A graph may pass on an
    alias of a weight, so find its `Accumulator` through `owner`.
    """

    label: ClassVar[str]  # It defines `torch_5d::{label}` and `torch_5d::{label}_backward`.
    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    _eager: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        both = {"forward": staticmethod(cls.forward), "backward": staticmethod(cls.backward)}
        cls._eager = applying(type(cls.__name__, (torch.autograd.Function,), both))
        _CLASSES[cls.label] = cls
        _define_both(cls)

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        """Empty tensors with the outputs' shapes and dtypes."""
        raise NotImplementedError

    @staticmethod
    def saved(options: Options, *tensors: Any) -> Sequence[int]:
        """Which of `(*tensors, *outputs)` go to `save_for_backward`. The compiler may recompute the inputs.

        Whatever else is saved, of any shape, waits on `ctx`.
        """
        return ()

    @staticmethod
    def accumulated(options: Options, *tensors: Any) -> Sequence[int]:
        """Which tensors are weights whose gradients `backward` hands to their `Accumulator`s."""
        return ()

    @classmethod
    def run(cls, owner: Any, options: Options, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        """`owner` is None, or has `owner.handle = handle(owner)`. Each value of `options` is compiled."""
        if not torch.compiler.is_compiling():
            return cls._eager(owner, options, *tensors)
        held = None if owner is None else owner.handle
        token, *outputs = _in_graph(cls.label, chain.token, held, tuple(options), *tensors)
        if chain.token is not None:
            chain.token = chain.last = token
        return tuple(outputs)


class _Context:
    """What an operator's `ctx` is in a compiled graph. The token that `forward` returns carries it."""

    def __init__(self, needs: Sequence[bool]) -> None:
        self.needs_input_grad = (False, False, *needs)
        self.saved_tensors: tuple[Any, ...] = ()
        self.materialize = True
        self.blanks: list[Any] = []  # the shape, dtype and device of each input, then output

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize = value

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        pass

    def zeros(self, index: int) -> Tensor:
        shape, dtype, device = self.blanks[index]
        return torch.zeros(shape, dtype=dtype, device=device)

    def gradient(self, index: int, grad: Tensor | None) -> Tensor:
        """An input's, as the graph expects it."""
        if grad is None:
            return self.zeros(index)
        dtype = self.blanks[index][1]
        return _packed(grad if grad.dtype is dtype else grad.to(dtype))


def _define_both(cls: type[Operator]) -> None:
    # Inductor takes an operator's device from its first tensor, so tokens come last.
    def forward(
        tensors: list[Any], options: Options, needs: list[bool], held: Any, token: Any
    ) -> list[Tensor]:
        ctx = _Context(needs)
        results = cls.forward(ctx, None if held is None else owner_of(held), options, *tensors)
        outputs = [_packed(y) for y in results]
        known = [*tensors, *results]
        ctx.blanks = [x if x is None else (x.shape, x.dtype, x.device) for x in known]
        # What the graph will hand back is not kept here too.
        places = {id(known[index]): place for place, index in enumerate(cls.saved(options, *tensors))}
        pack = PACKING.get()
        ctx.saved_tensors = tuple(
            x if x is None else places[id(x)] if id(x) in places else pack(x) for x in ctx.saved_tensors
        )
        return [carrying([ctx]), *outputs]

    def backward(
        grads: list[Any], saved: list[Any], carrier: Tensor, wanted: list[int], *others: Any
    ) -> list[Tensor]:
        ctx = carried(carrier).pop()
        inputs = len(ctx.blanks) - len(grads)
        found: Sequence[Any] = [None] * inputs
        if any(ctx.needs_input_grad) and any(grad is not None for grad in grads):
            ctx.saved_tensors = tuple(saved[x] if type(x) is int else x and x() for x in ctx.saved_tensors)
            if ctx.materialize:
                grads = [ctx.zeros(inputs + i) if grad is None else grad for i, grad in enumerate(grads)]
            found = cls.backward(ctx, *grads)[2:]
        return [next_token(others[-1]), *[ctx.gradient(i, found[i]) for i in wanted]]

    def fake_forward(tensors: list[Any], options: Options, *_: Any) -> list[Tensor]:
        return [new_token(), *(y.new_empty(y.shape) for y in cls.fake(options, *tensors))]

    define(
        cls.label,
        "(Tensor?[] tensors, Scalar[] options, bool[] needs, Tensor? owner, Tensor? token) -> Tensor[]",
        forward,
        fake_forward,
    )
    define(
        f"{cls.label}_backward",
        "(Tensor?[] grads, Tensor?[] saved, Tensor carrier, int[] wanted, SymInt[] sizes, str kinds, "
        "Tensor? token) -> Tensor[]",
        backward,
        _fake_backward,
    )


def _fake_backward(
    grads: Any, saved: Any, carrier: Any, wanted: Any, sizes: list[int], kinds: str, token: Any
) -> list[Tensor]:
    """`kinds` has "dimensions,dtype,device" for each gradient, and `sizes` their shapes, end to end."""
    results, rest = [new_token()], iter(sizes)
    for dimensions, dtype, device in (kind.split(",") for kind in kinds.split()):
        shape = [next(rest) for _ in range(int(dimensions))]
        results.append(torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device))
    return results


class _InGraph(torch.autograd.Function):
    """What AOTAutograd traces in an operator's place."""

    @staticmethod
    def forward(
        ctx: Any, name: str, token: Any, held: Any, options: Options, needs: list[bool], *tensors: Any
    ) -> tuple[Tensor, ...]:
        cls = _CLASSES[name]
        carrier, *outputs = DEFINED[name](tensors, options, needs, held, token)
        known, accumulated = [*tensors, *outputs], cls.accumulated(options, *tensors)
        ctx.save_for_backward(carrier, *(known[index] for index in cls.saved(options, *tensors)))
        ctx.set_materialize_grads(False)
        ctx.name, ctx.inputs = name, len(tensors)
        ctx.wanted = [i for i, needed in enumerate(needs) if needed and i not in accumulated]
        ctx.sizes = [size for i in ctx.wanted for size in tensors[i].shape]
        ctx.kinds = " ".join(f"{x.ndim},{x.dtype},{x.device}" for x in (tensors[i] for i in ctx.wanted))
        if not any(needs):
            ctx.mark_non_differentiable(*outputs)
        return carrier, *outputs

    @staticmethod
    def backward(ctx: Any, token: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        carrier, *saved = ctx.saved_tensors
        backward = DEFINED[f"{ctx.name}_backward"]
        token, *found = backward(grads, saved, carrier, ctx.wanted, ctx.sizes, ctx.kinds, token)
        results = dict(zip(ctx.wanted, found, strict=True))
        token = token if ctx.needs_input_grad[1] else None
        return None, token, None, None, None, *(results.get(i) for i in range(ctx.inputs))


@torch.compiler.allow_in_graph
def _in_graph(name: str, token: Any, held: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
    compat.forbid_buffer_reuse(DEFINED.values())
    if not torch.is_grad_enabled():
        tensors = tuple(x if x is None else x.detach() for x in tensors)
    needs = [x is not None and x.requires_grad for x in tensors]
    with torch.enable_grad():  # Or the token's gradient would end here, and later weights' be dropped.
        return _InGraph.apply(name, token, held, options, needs, *tensors)
