"""What a run with findings adds to Trainer's logs, and says at its end."""

from hf_guard.trainer.part import Part
from hf_guard.trainer.reporting.counts import Counts

PARTS: tuple[type[Part], ...] = (Counts,)
