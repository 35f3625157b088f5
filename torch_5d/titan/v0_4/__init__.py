"""torchtitan 0.4.0: Python configs, in which our parts replace those of the model's config."""

from torch_5d.titan.v0_4.config import extend

__all__ = ["extend"]
