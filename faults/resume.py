"""Faults for the resume guard, and their healthy look-alikes."""
