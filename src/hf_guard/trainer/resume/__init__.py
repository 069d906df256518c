"""When Trainer runs the resume guard."""

from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = ()
