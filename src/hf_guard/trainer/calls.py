"""Tells Trainer's calls of the model from everybody else's, and shows Trainer's to the parts."""

import logging
import sys
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from accelerate.state import GradientState
from torch import nn

from hf_guard.trainer.announce import say
from hf_guard.trainer.hooks import Hooks
from hf_guard.trainer.part import Forward

if TYPE_CHECKING:
    from hf_guard.trainer.run import Run

_no_evaluations: WeakSet[Any] = WeakSet()
"""Trainer leaves a training loader before its end, so accelerate goes on calling it the active one."""


class ModelCalls:
    """No event says that an evaluation begins, so a call counts as one's if accelerate is iterating a loader for it."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._hooks: Hooks | None = None
        self._gradient_state = GradientState()
        self._unclaimed: Forward | None = None
        self._claiming = False

    @property
    def active_loader(self) -> Any:
        if self._claiming:
            loader = self._run.handed.get("eval_dataloader")
            return getattr(loader, "dataloader", loader)
        return self._gradient_state.active_dataloader

    @property
    def evaluating(self) -> bool:
        run = self._run
        if self._claiming:
            return True
        if run.in_step or run.model.training or torch.is_grad_enabled():
            return False
        loader = self.active_loader
        return loader is not None and (run.in_train or loader not in _no_evaluations)

    def watch(self, model: nn.Module) -> None:
        self.close()
        self._hooks = Hooks(model, self._before, self._after)

    def close(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def rule_out_active_loader(self) -> None:
        if (loader := self.active_loader) is not None:
            _no_evaluations.add(loader)

    def claim_latest(self) -> None:
        """XLA's loader runs ahead and may have ended, so only the event after a call shows that it was Trainer's."""
        if call := self._unclaimed:
            self._unclaimed, self._claiming = None, True
            try:
                self._run.parts.emit("before_forward", call)
            finally:
                self._claiming = False

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, call, self._unclaimed = self._run, Forward(module, args, kwargs), None
        if not (run.in_step or self.evaluating):
            if not module.training and run.args.device.type == "xla":
                self._unclaimed = call
            return None
        (run.parts.awake if run.in_step else run.parts).emit("before_forward", call)
        return call.args, call.kwargs

    def _after(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> Any:
        run = self._run
        if not (run.in_step or self.evaluating):
            return None
        if output is None and (error := sys.exc_info()[1]):
            # torch lets no hook replace the error, so a callback alone can only speak beside it.
            if run.trainer is None and (explained := run.explain(error)):
                say(str(explained), logging.ERROR)
                error.__notes__ = [*getattr(error, "__notes__", ()), str(explained)]
            return None
        call = Forward(module, args, kwargs, output)
        (run.parts.awake if run.in_step else run.parts).emit("after_forward", call)
        return call.output
