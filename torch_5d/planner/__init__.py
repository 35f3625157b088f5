"""Predicts a layout's memory, traffic and step time, and searches for the fastest that fits."""

from torch_5d.config.hardware import Hardware
from torch_5d.planner.cost.estimate import Estimate
from torch_5d.planner.report.result import Report, plan

__all__ = ["Estimate", "Hardware", "Report", "plan"]
