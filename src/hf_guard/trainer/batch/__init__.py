"""When Trainer runs the batch guard."""

from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = ()
