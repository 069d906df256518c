"""The model and the optimizer: what is inside their wrappers, and hooks that last for a moment."""

from torch import nn

from hf_guard.common.hooks import hooked, runs_library_code
from hf_guard.common.optimizers import held, loses_epsilon_in_float16
from hf_guard.common.wrappers import buffer_of, inner_model, inner_optimizer, is_compiled, recomputes_activations
from hf_guard.limits.weightless import is_library_code

__all__ = [
    "buffer_of",
    "calls_user_code",
    "held",
    "hooked",
    "inner_model",
    "inner_optimizer",
    "is_compiled",
    "loses_epsilon_in_float16",
    "recomputes_activations",
]


def calls_user_code(model: nn.Module) -> bool:
    """Whether one more forward pass might reach a method, a patch or a hook of the user's."""
    return not (is_library_code(model) and all(map(runs_library_code, model.modules())))
