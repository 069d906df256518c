"""What stands between the loader and the model's tables and loss, and so how a batch can be judged."""

import sys
from functools import cached_property

from torch import nn
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from hf_guard.api import Run
from hf_guard.common.wrappers import is_compiled
from hf_guard.limits.confirmation import plain_tables
from hf_guard.limits.weightless import has_hooks_of_the_user, is_library_code, passes_inputs_on
from hf_guard.trainer import internals


class Route:
    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._direct: dict[bool, bool] = {}

    def is_direct(self, training: bool, afresh: bool = False) -> bool:
        """Whether no code of the user's is on the way, so that the host batch is what the model will get."""
        if afresh or training not in self._direct:
            trainer = self._trainer
            overrides = internals.overridden_methods(trainer) if afresh else self._run.overrides
            self._direct[training] = (
                overrides.isdisjoint(internals.TRAINING_METHODS if training else internals.EVALUATION_METHODS)
                and trainer.compute_loss_func is None
                and type(trainer.label_smoother) in (type(None), LabelSmoother)
                and trainer.model is self._run.model
                and (trainer.model_wrapped is trainer.model or passes_inputs_on(type(trainer.model_wrapped)))
                and (is_library_code(trainer.model) if afresh else self._run.limits.inspector.library_code)
                and not has_hooks_of_the_user(trainer.model)
            )
        return self._direct[training]

    @cached_property
    def can_trace(self) -> bool:
        """Whether a healthy step can be watched without changing how it runs."""
        return not (self._run.backend.lazy or self._run.args.n_gpu > 1 or self._compiled)

    @property
    def has_compiled(self) -> bool:
        """Whether this process holds compiled code. A watched step would compile it again."""
        frames = sys.modules.get("torch._dynamo.convert_frame")
        return bool(frames and frames.input_codes.seen)

    @cached_property
    def tables(self) -> list[nn.Module]:
        """The embedding tables that can take a hook."""
        return [] if self._compiled else plain_tables(self._run.model)

    @cached_property
    def _compiled(self) -> bool:
        return bool(self._run.args.torch_compile) or is_compiled(self._run.model)
