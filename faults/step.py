"""Faults for the step guard, and their healthy look-alikes."""
