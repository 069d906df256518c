"""Faults for the resume guard, and their healthy look-alikes."""

from faults.resume import devices

__all__ = ["devices"]
