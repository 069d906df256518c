"""Faults for the batch guard, and their healthy look-alikes."""
