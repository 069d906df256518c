"""What a model accepts, whether a batch is inside it, which row is not, and whether it arrived intact."""

from hf_guard.batch.fault import Fault
from hf_guard.batch.function import check_batch
from hf_guard.batch.inspector import Inspector
from hf_guard.batch.wording import to_finding, tokenizer_of

__all__ = ["Fault", "Inspector", "check_batch", "to_finding", "tokenizer_of"]
