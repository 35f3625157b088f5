"""Runs a model's initialiser on placeholders, to learn how each of its meta tensors is made."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat, hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.names import named_tensors
from torch_5d.models.hf import peft_files, tensor_names
from torch_5d.weights.deferred_init.constructors import Constructors, constructor_writes
from torch_5d.weights.deferred_init.deferred_tensor import DeferredTensor, seeds
from torch_5d.weights.deferred_init.placeholder import Cell, Placeholder
from torch_5d.weights.deferred_init.recorder import InitRecorder

_WAY_OUT = "build it on a real device, or pass weights= that hold it"
_MOVE = "Move that into the model's _init_weights(module), or its init_weights() if that is your own"


def record(model: nn.Module, names: Collection[str], seed: int) -> dict[str, DeferredTensor]:
    """A deferred tensor for each of `names`. The model and the global generator are left as they were."""
    recorder, constructors = InitRecorder(seed), Constructors(model, names)
    with (
        _restored(model),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        compat.trunc_normal_seen_by(partial(_truncated_normal, recorder)),
    ):
        torch.default_generator.manual_seed(seeds(str(seed))[0])
        placeholders = _install_placeholders(model, recorder)
        try:
            with recorder, constructors.watching():
                repeated = _initialise(model, placeholders)
                now = named_tensors(model)
                for name in names:
                    if now[name] is not placeholders[name]:
                        placeholders[name].data = now[name]
        except Exception as error:
            raise PlanError(
                f"The initialiser of {type(model).__name__} cannot be recorded ({type(error).__name__}: "
                f"{error}), and {next(iter(names))} is on the meta device. Change that, {_WAY_OUT}."
            ) from error
    recorded = {name: placeholders[name].cell.deferred for name in names}
    if blank := [name for name, deferred in recorded.items() if deferred.blank]:
        others = f" Likewise {len(blank) - 1} more, such as {blank[-1]}." if len(blank) > 1 else ""
        raise PlanError(
            f"{blank[0]} is on the meta device, and {recorded[blank[0]].why}. Set it element-wise in its "
            f"module's reset_parameters(), {_WAY_OUT}.{others}"
        )
    for how in constructors.not_repeated.values():
        raise PlanError(
            f"{how} to initialise weights, but the model is on the meta device, and constructors are not run "
            f"again. {_MOVE}, {_WAY_OUT}."
        )
    if again := [name for name in _written_again(model, placeholders, repeated) if name in names]:
        raise PlanError(
            f"{again[0]} was written to after the model was built, but the meta device keeps no values. "
            f"{_MOVE}, and leave calling it to parallelize. Or {_WAY_OUT}."
        )
    for name, deferred in recorded.items():
        _try_replaying(name, deferred)
    return recorded


def _truncated_normal(recorder: InitRecorder, x: Tensor, sample: Callable[..., object]) -> bool:
    if not isinstance(x, Placeholder):
        return False
    # It counts as the writes that it makes on the meta device, which differ between releases of torch.
    sample(meta := x.meta.clone(), generator=None)
    torch.autograd.graph.increment_version([x] * compat.version(meta))
    return recorder.draw(x, sample)


def _writes(tensors: dict[str, Tensor]) -> Counter[int]:
    """By id, how often each was changed in place, which is all that a meta tensor remembers."""
    return Counter({id(x): compat.version(x) for x in tensors.values() if not x.is_inference()})


def _written_again(model: nn.Module, placeholders: dict[str, Tensor], repeated: Counter[int]) -> list[str]:
    """Parameters with more writes than the initialiser `repeated`. Buffers are often built in place."""
    parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    left = _writes(parameters)
    for placeholder, name in {id(placeholders[name]): name for name in parameters}.items():
        left[id(parameters[name])] -= repeated[placeholder]
    return [name for name, x in parameters.items() if left[id(x)] > 0]


def _try_replaying(name: str, deferred: DeferredTensor) -> None:
    """Recording does not check arguments, and a failure in `fill` would reach only some ranks."""
    corners = {tuple(s.start for s in x.window.box) for x in deferred.writes[:1] + deferred.writes[-1:]}
    try:
        for corner in corners:
            deferred.compute(tuple(slice(i, i + 1) for i in corner))
    except (RuntimeError, ValueError, ArithmeticError) as error:
        raise PlanError(f"The initialiser of {name} fails ({error}). Correct it, {_WAY_OUT}.") from error


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Undoes every assignment to an attribute, parameter or buffer."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for state, old in saved:
            state.update({key: value.copy() for key, value in old.items() if isinstance(value, dict | set)})
        yield
    finally:
        for state, old in saved:
            state.clear()
            state.update(old)


def _install_placeholders(model: nn.Module, recorder: InitRecorder) -> dict[str, Any]:
    # transformers ties after it initialises, so the head must not overwrite the embedding's padding row.
    followers = tensor_names.tied_followers(model)
    made: dict[object, Tensor] = {}
    tensors = named_tensors(model)
    for name, tensor in tensors.items():
        key = name if name in followers else id(tensor)
        if key not in made:
            deferred = (
                DeferredTensor.empty(tensor) if tensor.is_meta else DeferredTensor.holding(tensor.detach())
            )
            made[key] = Placeholder(Cell(name, deferred))
            if isinstance(tensor, nn.Parameter):
                with recorder:
                    made[key] = nn.Parameter(made[key], tensor.requires_grad)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, made[key])
    return named_tensors(model)


def _initialise(model: nn.Module, tensors: dict[str, Tensor]) -> Counter[int]:
    """Does what constructors do, as far as they can be asked to again, and counts their writes."""

    def reset(module: nn.Module) -> None:
        if method := getattr(module, "reset_parameters", getattr(module, compat.RESET_PARAMETERS, None)):
            method()

    model.apply(reset)
    # On the meta device, transformers' constructors leave its initialisers out.
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in tensors}
    skipped = [name for name, module in owners.items() if not tensor_names.is_initialised(module)]
    before = _writes(tensors)
    tensor_names.initialise(model)
    new = _writes({name: tensors[name] for name in skipped}) - before
    # What was reset before it was tied is gone.
    new += before & _writes(
        {name: tensors[name] for name in tensor_names.tied_followers(model) & tensors.keys()}
    )
    if not tensor_names.is_transformers(base := peft_files.base(model)):
        if init_weights := getattr(base, "init_weights", None):
            init_weights()
        elif init_module := getattr(base, hf_compat.INIT_WEIGHTS, None):
            base.apply(init_module)
    peft_files.initialise(model)
    own = Counter(id(tensors[name]) for name, module in owners.items() if constructor_writes(module))
    return _writes(tensors) + own - new
