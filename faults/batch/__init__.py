"""Faults in the data, and data that only looks faulty."""

from faults.batch import look_alikes, rows, shapes, targets, transit, values

__all__ = ["look_alikes", "rows", "shapes", "targets", "transit", "values"]
