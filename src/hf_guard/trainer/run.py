"""What the parts share while they guard one Trainer."""

import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from accelerate.state import GradientState
from torch import nn

from hf_guard.config import GuardConfig
from hf_guard.findings import Finding, GuardError, Ledger
from hf_guard.mesh.ranks import Ranks, connect
from hf_guard.trainer.agreement import Agreement
from hf_guard.trainer.announce import Announcer, say
from hf_guard.trainer.dispatch import Dispatcher
from hf_guard.trainer.hooks import Hooks
from hf_guard.trainer.part import Forward, Part

_LOOP_ENDS = ("on_train_end", "on_evaluate", "on_predict")
_abandoned_loaders: WeakSet[Any] = WeakSet()
"""Trainer leaves a training loader before its end, so accelerate goes on calling it the active one."""


class Run:
    def __init__(self, config: GuardConfig, ledger: Ledger, kinds: Iterable[type[Part]], trainer: Any = None) -> None:
        self.config = config
        self.ledger = ledger
        self.trainer = trainer
        """The Trainer under `GuardMixin`; None under a callback alone."""

        # What Trainer handed over with its latest event.
        self.args: Any = None
        self.state: Any = None
        self.control: Any = None
        self.handed: dict[str, Any] = {}
        self.model: Any = None

        self.in_train = False
        self.in_step = False
        self.eval_name = "eval"
        self.rows: Sequence[int] = ()
        """Dataset rows of the batch that is in `forward`, or was last; empty where unknown."""
        self.step_rows: list[int] = []
        """Dataset rows of this optimizer step, on this rank."""
        self.step_discarded = False
        """Set it to keep this step from the weights, on every rank."""
        self.device_veto: torch.Tensor | None = None
        """A flag that is never read on the host: where it is true, this step's gradients are zeroed."""
        self.skipped_steps = 0
        self.unchecked: list[str] = []

        self._unchecked_said = 0
        self._unclaimed: Forward | None = None
        self._claiming = False
        self._hooks: Hooks | None = None
        self._gradient_state = GradientState()
        self._announcer = Announcer(ledger)
        self.agreement = Agreement(self)
        self.parts = Dispatcher(self.report)
        self.parts.replace(kind(self) for kind in kinds if not kind.codes or any(map(config.checks, kind.codes)))

    @cached_property
    def ranks(self) -> Ranks:
        return connect()

    @property
    def optimizer(self) -> Any:
        return self.handed.get("optimizer")

    @property
    def lr_scheduler(self) -> Any:
        return self.handed.get("lr_scheduler")

    @property
    def train_dataloader(self) -> Any:
        return self.handed.get("train_dataloader")

    @property
    def processing_class(self) -> Any:
        return self.handed.get("processing_class")

    @property
    def active_loader(self) -> Any:
        """The loader that accelerate is iterating, if any."""
        if self._claiming:
            loader = self.handed.get("eval_dataloader")
            return getattr(loader, "dataloader", loader)
        return self._gradient_state.active_dataloader

    @property
    def step(self) -> int:
        """The step being trained, counted from 1 as in Trainer's logs; between steps, the last one done."""
        return int(self.state.global_step) + self.in_step

    @property
    def evaluating(self) -> bool:
        """Whether a call of the model at this moment belongs to `evaluate()` or `predict()`."""
        if self._claiming:
            return True
        if self.in_step or self.model.training or torch.is_grad_enabled():
            return False
        loader = self.active_loader
        return loader is not None and (self.in_train or loader not in _abandoned_loaders)

    def report(self, *findings: Finding) -> None:
        """Hand in findings. One that is `raised` stops the run: at once in one process, else when the ranks agree."""
        if wanted := [self.stamp(finding) for finding in findings if self.config.checks(finding.code)]:
            self.agreement.add(wanted)

    def report_once(self, *findings: Finding) -> None:
        """For what every rank finds alike."""
        if self.ranks.rank == 0:
            self.report(*findings)

    def stamp(self, finding: Finding) -> Finding:
        return replace(
            finding,
            step=self.step if finding.step is None else finding.step,
            rank=self.ranks.rank if finding.rank is None else finding.rank,
            split=finding.split or (self.eval_name if self.evaluating else "train"),
        )

    def publish(self, findings: list[Finding]) -> None:
        """Record findings that every rank now has, and stop if one of them says so."""
        self._announcer.announce(findings, self.args.output_dir, speaks=self.ranks.rank == 0)
        if fatal := [finding for finding in findings if finding.action == "raised"]:
            self.leave_loop()
            raise GuardError(fatal)

    def publish_alone(self, error: GuardError) -> GuardError:
        """Record an error that ends this process before the ranks can meet again."""
        GuardError.__init__(error, map(self.stamp, error.findings))
        self._announcer.announce(error.findings, self.args.output_dir, speaks=True)
        self.leave_loop()
        return error

    def explain(self, error: BaseException) -> GuardError | None:
        """Somebody else's error as a finding, if a part knows it."""
        if isinstance(error, GuardError):
            return None
        explained: GuardError | None = self.parts.emit("explain", error)
        if explained is None or not all(self.config.checks(finding.code) for finding in explained.findings):
            return None
        return self.publish_alone(explained)

    def cannot_check(self, what: str) -> None:
        """Note a check that cannot run on this set-up, as a phrase: 'x (why)'."""
        if what not in self.unchecked:
            self.unchecked.append(what)

    def handle(self, event: str, args: Any, state: Any, control: Any, handed: dict[str, Any], *payload: Any) -> None:
        self.args, self.state, self.control, self.handed = args, state, control, handed
        if handed["model"] is not self.model:
            self._watch(handed["model"])
        if event == "on_step_begin":
            self.in_step = True
        elif event == "on_step_end":
            self.in_step = False
        elif event == "on_train_begin":
            self.leave_loop()
            self.in_train = True
        elif event == "on_prediction_step" and self._unclaimed:
            self._claim(self._unclaimed)

        together = event != "on_init_end" and self.ranks.size > 1
        if together:
            self.agreement.before(event)
        self.parts.emit(event, *payload)
        if together:
            self.agreement.after(event)

        if event == "on_pre_optimizer_step":
            self._enforce_vetoes()
        elif event == "on_step_end":
            self._forget_step()
        elif event == "on_train_end":
            self.in_train = False
        if event in ("on_init_end", "on_step_begin") and (loader := self.active_loader) is not None:
            _abandoned_loaders.add(loader)
        if len(self.unchecked) > self._unchecked_said and (event == "on_step_end" or event in _LOOP_ENDS):
            self._say_unchecked()

    def leave_loop(self) -> None:
        """Trainer has no event for a loop that an error ends."""
        self.in_train = self.in_step = False
        self._forget_step()

    def close(self) -> None:
        self.parts.emit("close")
        self.parts.replace(())
        if self._hooks:
            self._hooks.remove()

    def _forget_step(self) -> None:
        self.step_rows, self.step_discarded, self.device_veto = [], False, None

    def _enforce_vetoes(self) -> None:
        if self.step_discarded:
            # Optimizers pass over a gradient that is None; a zero one would still move the weights and their state.
            self.skipped_steps += 1
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        elif self.device_veto is not None:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(self.device_veto, 0)

    def _say_unchecked(self) -> None:
        news = self.unchecked[self._unchecked_said :]
        if self.ranks.rank == 0:
            level = logging.INFO if self._unchecked_said else logging.WARNING
            say(f"hf_guard does not check: {'; '.join(news)}.", level)
        self._unchecked_said = len(self.unchecked)

    def _watch(self, model: nn.Module) -> None:
        if self._hooks:
            self._hooks.remove()
        self.model = model
        self._hooks = Hooks(model, self._before_forward, self._after_forward)

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, self._unclaimed = Forward(module, args, kwargs), None
        if not (self.in_step or self.evaluating):
            if not module.training and self.args.device.type == "xla":
                self._unclaimed = call
            return None
        self.parts.emit("before_forward", call)
        return call.args, call.kwargs

    def _claim(self, call: Forward) -> None:
        """XLA's loader runs ahead and may have ended, so only the event after a call shows that it was Trainer's."""
        self._unclaimed, self._claiming = None, True
        try:
            self.parts.emit("before_forward", call)
        finally:
            self._claiming = False

    def _after_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> Any:
        if not (self.in_step or self.evaluating):
            return None
        if output is None and (error := sys.exc_info()[1]):
            # torch lets no hook replace the error, so a callback alone can only speak beside it.
            if self.trainer is None and (explained := self.explain(error)):
                say(str(explained), logging.ERROR)
                error.__notes__ = [*getattr(error, "__notes__", ()), str(explained)]
            return None
        call = Forward(module, args, kwargs, output)
        self.parts.emit("after_forward", call)
        return call.output
