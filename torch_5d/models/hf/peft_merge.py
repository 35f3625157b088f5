"""Folds LoRA adapters into their base model, one weight at a time, by PEFT's own arithmetic."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_5d.models.hf import lora, peft_files


class Merger:
    """Names are the PEFT model's, and keys the plain model's. `adapters` are `peft_files.adapters`."""

    def __init__(self, skeleton: Any, adapters: Mapping[str, Any]) -> None:
        from peft import LoraConfig, get_peft_model

        self.model: Any = None
        for name, adapter in adapters.items():
            # A setting from a file reads no weight and imports nothing.
            inert = {"init_lora_weights": False, "megatron_config": None, "base_model_name_or_path": None}
            config = LoraConfig.from_peft_type(**adapter["config"] | inert)
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                if self.model is None:
                    self.model = get_peft_model(skeleton, config, name)
                else:
                    self.model.add_adapter(name, config)
        active = [name for name, adapter in adapters.items() if adapter.get("active", name == "default")]
        self.model.base_model.set_adapter(active or list(adapters)[:1])
        self._pending = [name for name in self.model.active_adapters if not adapters[name].get("merged")]
        self._prefix, self._base = lora.core(self.model)

    def key_of(self, name: str) -> str | None:
        return peft_files.base_name(self.model, name)

    def name_of(self, key: str) -> str:
        """Of the tensor itself, or of the copy that PEFT trains in its place."""
        path, dot, leaf = key.rpartition(".")
        return f"{self._prefix}{path and lora.inner_name(self._base, path)}{dot}{leaf}"

    def updates_of(self, key: str) -> list[str]:
        """The adapters' tensors that are folded into it."""
        outer, wrapper, _ = self._around(key)
        names = (f"{outer}.{name}" for name in wrapper.state_dict()) if wrapper else ()
        return [name for name in names if self.key_of(name) is None]

    def merged(self, key: str, whole: Callable[[str], Tensor]) -> Tensor:
        """In at least fp32. `whole` gives a tensor of its own each time."""
        outer, wrapper, leaf = self._around(key)
        wrapper, name = copy.deepcopy(wrapper), self.name_of(key)
        base = wrapper.get_base_layer()
        # A linear layer's weight and bias are merged together, and stacks of experts each alone.
        others = [] if hasattr(wrapper, "parameter_name") else [x for x, _ in base.named_parameters()]
        names = {name, *(name.removesuffix(leaf) + x for x in others), *self.updates_of(key)}
        state = {x.removeprefix(f"{outer}."): _widened(whole(x)) for x in names}
        wrapper.load_state_dict(state, strict=False, assign=True)
        while wrapper is not base:
            if getattr(wrapper, "parameter_name", leaf) == leaf:
                wrapper.merge(adapter_names=self._pending)
            wrapper = wrapper.base_layer
        return getattr(base, leaf).detach()

    def _around(self, key: str) -> tuple[str, Any, str]:
        """The name of its outermost wrapper, that wrapper if it adds anything, and the tensor's attribute."""
        path, _, leaf = self.name_of(key).rpartition(".")
        outer, wrappers = lora.around(self.model, path)
        adds = any(getattr(x, "parameter_name", leaf) == leaf for x in wrappers)
        return outer, wrappers[-1] if adds else None, leaf


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
