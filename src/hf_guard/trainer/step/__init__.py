"""When Trainer runs the step guard."""

from hf_guard.trainer.batch import RowTracking
from hf_guard.trainer.part import Part
from hf_guard.trainer.step.evaluation import FiniteEvalLoss, LabelNames
from hf_guard.trainer.step.loss_scale import RepairLossScale, WatchLossScale
from hf_guard.trainer.step.memory import OutOfMemory
from hf_guard.trainer.step.non_finite import NonFiniteSteps
from hf_guard.trainer.step.sparse import SparseGradients
from hf_guard.trainer.step.start import CutOffGraph, FiniteWeights, Float16Weights, NothingTrainable
from hf_guard.trainer.step.updates import IdleParameters, OptimizerContents, ZeroLearningRate

PARTS: tuple[type[Part], ...] = (
    RowTracking,
    SparseGradients,
    FiniteWeights,
    Float16Weights,
    NothingTrainable,
    CutOffGraph,
    NonFiniteSteps,
    RepairLossScale,
    WatchLossScale,
    OptimizerContents,
    IdleParameters,
    ZeroLearningRate,
    FiniteEvalLoss,
    LabelNames,
    OutOfMemory,
)
