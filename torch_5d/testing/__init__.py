"""Checks on local CPU ranks that a layout computes what one process computes."""

from torch_5d.testing.compare import check
from torch_5d.testing.report import Mismatch, Report

__all__ = ["Mismatch", "Report", "check"]
