"""Faults for the mesh guard, and their healthy look-alikes."""

from faults.mesh import outputs, xla

__all__ = ["outputs", "xla"]
