"""The releases of torchtitan that we support, and what they need to be imported and to run on a CPU.

Only this file and the folders that it picks, `v0_2` and `v0_4`, import torchtitan.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

SUPPORTED = {"0.2.2": "JobConfig", "0.4.0": "extend"}  # each with the public name that belongs to it


class UnsupportedRelease(ImportError):
    """torchtitan is missing, or is a release that the plug-in was not made for."""


def installed() -> str | None:
    try:
        return importlib.metadata.version("torchtitan").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def require(name: str | None = None) -> str:
    """The installed release, which must be the one that has the public `name`."""
    found = installed()
    if found is None:
        raise UnsupportedRelease("torchtitan is not installed. Install torch-5d with its extra, [titan].")
    if found not in SUPPORTED or name not in (None, SUPPORTED[found]):
        raise UnsupportedRelease(
            f"torchtitan {found} is installed. The plug-in runs TOML recipes on torchtitan 0.2.2 "
            "(pip install torchtitan==0.2.2), and Python configs on 0.4.0 (torch_5d.titan.extend)."
        )
    return found


def binding(name: str | None = None) -> ModuleType:
    """Imports the plug-in's folder for the installed release."""
    major, minor, _ = require(name).split(".")
    folder = f"{__package__}.v{major}_{minor}"
    if folder not in sys.modules:
        import torch

        if minor == "2" and "triton" not in sys.modules and not importlib.util.find_spec("triton"):
            _import_without_triton()
        importlib.import_module(folder)
        if not torch.accelerator.is_available():
            use_cpu()
    return sys.modules[folder]


def _import_without_triton() -> None:
    """torchtitan defines a triton kernel as it is imported. Our dispatch replaces its only caller."""
    from torch_5d.core import compat

    # torch must have seen that there is no triton before one seems to appear.
    importlib.import_module(compat.INDUCTOR)
    language: Any = SimpleNamespace(constexpr=int)
    triton: Any = SimpleNamespace(jit=lambda kernel: kernel, language=language)
    sys.modules.update({"triton": triton, "triton.language": language})
    try:
        importlib.import_module("torchtitan.models.moe.kernels")
    finally:
        del sys.modules["triton"], sys.modules["triton.language"]


class _Cpu:
    """What torchtitan asks of `torch.cuda`. It has no allocator to report on, so memory reads 0."""

    def current_device(self) -> int:
        return 0

    def device_count(self) -> int:
        return 1

    def get_device_name(self, device: object) -> str:
        return "CPU"

    def get_device_properties(self, device: object) -> SimpleNamespace:
        return SimpleNamespace(total_memory=2**30)

    def memory_stats(self, device: object) -> dict[str, int]:
        peaks = ("active_bytes.all.peak", "reserved_bytes.all.peak")
        return dict.fromkeys((*peaks, "num_alloc_retries", "num_ooms"), 0)

    def _nothing(self, *args: object) -> None:
        pass

    set_device = synchronize = empty_cache = reset_peak_memory_stats = is_initialized = _nothing


def use_cpu() -> None:
    """torchtitan takes CUDA where it finds no accelerator, and several of its modules copy that choice."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            for key, value in (("device_type", "cpu"), ("device_module", _Cpu())):
                if key in vars(module):
                    setattr(module, key, value)


def device_type() -> str:
    return str(importlib.import_module("torchtitan.tools.utils").device_type)
