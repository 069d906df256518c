"""When Trainer runs the reporting guard."""

from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = ()
