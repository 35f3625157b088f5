"""A plain copy of a parallel model to generate with. It has weights only while it is in use."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_5d.core import compat, hf_compat
from torch_5d.core.patch import Change, parameter_slots, patched
from torch_5d.export.stream import stream_weights
from torch_5d.model import program_of
from torch_5d.models.hf import lora, peft_files, tensor_names


class PlainCopy:
    def __init__(self, plain: nn.Module) -> None:
        """Before `parallelize` changes the model. It leaves adapters out, since their weights come merged."""
        base = peft_files.base(plain)
        with patched(lora.unwrapped(base)):
            empty = {id(x): nn.Parameter(x.to("meta"), requires_grad=False) for x in base.parameters()}
            self._model: Any = copy.deepcopy(base, empty)
        for module in self._model.modules():
            switches = filter(vars(module).get, ("gradient_checkpointing", hf_compat.USES_KERNELS))
            vars(module).update(dict.fromkeys(switches, False))
        self._model.eval()

    @contextlib.contextmanager
    def of(self, parallel: Any) -> Iterator[Any]:
        """With the weights that `parallel` has now. All ranks enter it together."""
        model, device = self._model, program_of(parallel).axes.device
        found = dict(stream_weights(parallel, dtype=parallel.plan.param_dtype, original_format=False))
        slots = list(parameter_slots(model))
        own = {name: nn.Parameter(found[name], requires_grad=False) for name, _, _ in slots if name in found}
        tied = {id(empty): own[name] for name, _, empty in slots if name in own}
        changes: list[Change] = [
            (compat.parameters(module), key, own[name] if name in own else tied[id(empty)])
            for name, (module, key), empty in slots
        ]
        if any(x.is_meta for name, x in model.named_buffers() if name not in found):
            self._initialise_buffers()
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            path, _, key = name.rpartition(".")
            changes.append(
                (compat.buffers(model.get_submodule(path)), key, found.get(name, buffer).to(device))
            )
        model.generation_config = parallel.generation_config
        with patched(changes):
            yield model

    def _initialise_buffers(self) -> None:
        """Rotary tables and the like, of a model that was built on the meta device."""
        for module in self._model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                compat.buffers(module)[key] = (
                    torch.empty_like(buffer, device="cpu") if buffer.is_meta else buffer
                )
        with torch.random.fork_rng(devices=[]):
            tensor_names.initialise(self._model)
