"""The mesh guard: gathering and agreement over one process, torch.distributed or XLA."""

from hf_guard.mesh.gathering import gather

__all__ = ["gather"]
