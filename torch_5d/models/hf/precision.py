"""Which of a model's weights stay in fp32 when the others are in 16 bits."""

import re

import torch
from torch import nn

from torch_5d.core import hf_compat
from torch_5d.core.patch import Slot, parameter_slots
from torch_5d.expert.routing import Router
from torch_5d.models.hf import lora
from torch_5d.models.hf.peft_files import WRAPPERS


def kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[Slot]:
    """Those that `from_pretrained(dtype=dtype)` would leave in fp32, and those of our own routers."""
    if dtype is None or dtype.itemsize >= 4:
        return set()
    prefix, core = lora.core(model)
    patterns = hf_compat.always_fp32(core)
    if dtype == torch.float16:
        patterns += hf_compat.fp32_beside_fp16(core)
    patterns = [pattern.replace("*", ".*") for pattern in patterns]
    return {
        slot
        for name, slot, _ in parameter_slots(model)
        if isinstance(slot[0], Router)
        or any(re.search(pattern, WRAPPERS.sub("", name.removeprefix(prefix))) for pattern in patterns)
    }
