"""Faults for the mesh guard, and their healthy look-alikes."""

from faults.mesh import outputs, ranks, replicas, xla

__all__ = ["outputs", "ranks", "replicas", "xla"]
