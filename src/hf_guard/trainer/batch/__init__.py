"""When Trainer runs the batch guard."""

from hf_guard.trainer.batch.arrival import TransitCheck
from hf_guard.trainer.batch.checking import BatchCheck
from hf_guard.trainer.batch.direct import DirectCheck
from hf_guard.trainer.batch.omissions import MissingInput, NeverShifted, NoLoss
from hf_guard.trainer.batch.totals import LabelSurvey, SkipTotals
from hf_guard.trainer.batch.tracking import RowTracking
from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = (
    RowTracking,
    BatchCheck,
    DirectCheck,
    TransitCheck,
    LabelSurvey,
    SkipTotals,
    MissingInput,
    NoLoss,
    NeverShifted,
)

__all__ = ["PARTS", "RowTracking"]
