"""When Trainer runs the step guard."""

from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = ()
