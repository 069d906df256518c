"""What a model accepts, whether a batch is inside it, which row is not, and whether it arrived intact."""

from hf_guard.batch.fault import Fault
from hf_guard.batch.inspector import Inspector

__all__ = ["Fault", "Inspector"]
