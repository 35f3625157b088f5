"""Checks on local CPU ranks that a layout computes what one process computes."""

from torch_5d.testing.report import Mismatch, Report
from torch_5d.testing.verdict import check

__all__ = ["Mismatch", "Report", "check"]
