"""When Trainer runs the resume guard."""

from hf_guard.trainer.part import Part
from hf_guard.trainer.resume.choosing import Choosing
from hf_guard.trainer.resume.continuity import Continuity
from hf_guard.trainer.resume.draws import Draws
from hf_guard.trainer.resume.intent import Intent
from hf_guard.trainer.resume.rehoming import Rehoming
from hf_guard.trainer.resume.sealing import Sealing
from hf_guard.trainer.resume.weights import Weights

# Choosing finds the checkpoint that the others compare with, before Sealing replaces the stamp that points to it.
PARTS: tuple[type[Part], ...] = (Choosing, Weights, Continuity, Intent, Draws, Sealing, Rehoming)
