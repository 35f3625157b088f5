"""Tensor and sequence parallelism: the styles that a model's tensor plan is written in."""

from torch_5d.tensor.styles import Column, Region, Row

__all__ = ["Column", "Region", "Row"]
