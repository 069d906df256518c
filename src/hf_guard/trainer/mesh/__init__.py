"""When Trainer runs the mesh guard."""

from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = ()
