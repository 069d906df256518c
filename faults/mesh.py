"""Faults for the mesh guard, and their healthy look-alikes."""
