"""When Trainer runs the mesh guard."""

from hf_guard.trainer.mesh.evaluation import GatherOutputs
from hf_guard.trainer.mesh.losses import ScalarLoss, SharedTrainLoss
from hf_guard.trainer.mesh.replicas import Replicas, UnaskedDataParallel
from hf_guard.trainer.mesh.together import Meetings, SameBatches, SameWeights
from hf_guard.trainer.mesh.xla import PlainKernels, PlainOptimizer, SingleHostSpmd, SteadyShapes, TiedWeights
from hf_guard.trainer.part import Part

PARTS: tuple[type[Part], ...] = (
    Meetings,
    TiedWeights,
    PlainOptimizer,
    PlainKernels,
    SteadyShapes,
    SingleHostSpmd,
    SameWeights,
    SameBatches,
    UnaskedDataParallel,
    Replicas,
    ScalarLoss,
    SharedTrainLoss,
    GatherOutputs,
)
