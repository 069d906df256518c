"""When Trainer runs the mesh guard."""

from hf_guard.trainer.mesh.evaluation import GatherOutputs
from hf_guard.trainer.mesh.losses import ScalarLoss, SharedTrainLoss
from hf_guard.trainer.mesh.xla import PlainOptimizer
from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = (PlainOptimizer, ScalarLoss, SharedTrainLoss, GatherOutputs)
