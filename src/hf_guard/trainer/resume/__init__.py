"""When Trainer runs the resume guard."""

from hf_guard.trainer.part import Part
from hf_guard.trainer.resume.rehoming import Rehoming

PARTS: tuple[type[Part], ...] = (Rehoming,)
