"""Checks a whole dataset against a model before the run, with the limits that guard it in training."""

from hf_guard.scanning.function import scan
from hf_guard.scanning.report import ScanReport

__all__ = ["ScanReport", "scan"]
