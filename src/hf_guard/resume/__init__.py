"""The resume guard: re-homing, and sealing, choosing and verifying checkpoints."""

from hf_guard.resume.rehoming import rehome

__all__ = ["rehome"]
