"""Compiled blocks: each is one graph, which blocks of one kind share."""

import itertools
import os
import types
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.operators import chain, next_token
from torch_5d.plan import Plan

MAX_GRAPHS = 256  # for one model: its kinds of block, each in every mode and shape that needs its own

_numbers = itertools.count()
_LIBRARIES = f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"


def _run(block: nn.Module, token: Tensor, selective: bool, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():  # The user has turned Dynamo off, and threads would share `chain`.
        warnings.warn("compile=True has no effect, because torch.compile is disabled.", stacklevel=1)
        return block(*args, **kwargs), None
    chain.token, chain.last, chain.selective = token, None, selective
    result = block(*args, **kwargs)
    last, chain.token, chain.last, chain.selective = chain.last, None, None, False
    return result, None if last is None else last.detach()  # As an output it keeps every operator alive.


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Compiler:
    """What the blocks of one model share."""

    def __init__(self, selective: bool) -> None:
        # Dynamo keeps graphs with a code object, and what it has learnt of shapes with its name.
        code = _run.__code__.replace(co_name=f"block_of_model_{next(_numbers)}")
        self.run = torch.compile(types.FunctionType(code, globals()), fullgraph=True)
        self.selective, self.settings = selective, compat.compiler_settings(MAX_GRAPHS, selective)
        self.errors = compat.tracing_errors()
        self.refused: set[int] = set()  # kinds of block


class CompiledBlock:
    def __init__(self, name: str, block: nn.Module, kind: int, compiler: _Compiler) -> None:
        self.name, self.block, self.kind, self.compiler = name, block, kind, compiler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiler = self.compiler
        if self.kind not in compiler.refused:
            try:
                return self.graph(*args, **kwargs)
            except compiler.errors as error:
                compiler.refused.add(self.kind)
                warnings.warn(
                    f"compile=True cannot make one graph of {self.name}, so it and the blocks like it run "
                    f"uncompiled. Results are the same. torch.compile says: {_reason(error)}",
                    stacklevel=1,
                )
        return self.block(*args, **kwargs)

    def graph(self, *args: Any, **kwargs: Any) -> Any:
        """Runs compiled, or raises."""
        compiler = self.compiler
        token = next_token(None).detach().requires_grad_(torch.is_grad_enabled())
        undo = [apply() for apply in compiler.settings]
        try:
            return compiler.run(self.block, token, compiler.selective, args, kwargs)[0]
        finally:
            for restore in undo:
                restore()


def _reason(error: Exception) -> str:
    """The first line of Dynamo's long message, and the place in the model."""
    lines = str(error).strip().splitlines()
    places = [line.strip() for line in lines if line.strip().startswith('File "')]
    theirs = [place for place in places if not place.removeprefix('File "').startswith(_LIBRARIES)]
    return ", at ".join([*lines[:1], *(theirs or places)[-1:]])


def compile_blocks(blocks: Mapping[str, nn.Module], plan: Plan) -> list[Callable[..., Any]]:
    """Nothing is traced until a block is called."""
    for module in (module for block in blocks.values() for module in block.modules()):
        forward = vars(module).get("forward")
        if forward is not None and not isinstance(forward, types.MethodType):
            # Dynamo guards on the identity of a replaced `forward`, but of a method only on its function.
            vars(module)["forward"] = types.MethodType(_call, forward)
    compiler = _Compiler(plan.recompute == "selective")
    kinds: dict[tuple[type, ...], int] = {}
    return [
        CompiledBlock(name, block, kinds.setdefault(tuple(map(type, block.modules())), len(kinds)), compiler)
        for name, block in blocks.items()
    ]


def graph_of(block: Callable[..., Any]) -> Callable[..., Any] | None:
    """None for a block that runs uncompiled."""
    if isinstance(block, CompiledBlock) and block.kind not in block.compiler.refused:
        return block.graph
    return None
