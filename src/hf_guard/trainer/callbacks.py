"""The callbacks: one line on any Trainer."""

from collections.abc import Callable
from typing import Any, ClassVar

from transformers import TrainerCallback

from hf_guard.config import GuardConfig, switched_on
from hf_guard.findings import Finding, Ledger
from hf_guard.trainer import batch, mesh, reporting, resume, step
from hf_guard.trainer.part import Part
from hf_guard.trainer.run import Run


def _passed_on(event: str, payload: str | None = None) -> Callable[..., None]:
    def method(self: "_Guards", args: Any, state: Any, control: Any, **handed: Any) -> None:
        # A callback that was added after construction never saw `on_init_end`.
        if run := self._run or self._start(args, state, control, handed):
            run.handle(event, args, state, control, handed, (handed.get(payload),) if payload else ())

    method.__name__ = event
    return method


class _Guards(TrainerCallback):
    _parts: ClassVar[tuple[type[Part], ...]]

    def __init__(self, config: GuardConfig | None = None) -> None:
        if config is not None and not isinstance(config, GuardConfig):
            raise TypeError(f"Options are given as a GuardConfig, such as GuardConfig(on_bad_batch='skip'): {config!r}")
        self.config = config or GuardConfig()
        self._ledger = Ledger()
        self._run: Run | None = None
        self._closed = False

    @property
    def findings(self) -> list[Finding]:
        """All findings so far, from every rank."""
        return list(self._ledger.findings)

    @property
    def unchecked(self) -> list[str]:
        """What could not be checked on this set-up."""
        return list(self._run.unchecked) if self._run else []

    def close(self) -> None:
        """Stop guarding, and take the hooks off the model."""
        if self._run:
            self._run.close()
        self._run, self._closed = None, True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config,), {"_ledger": self._ledger}

    def _start(self, args: Any, state: Any, control: Any, handed: dict[str, Any], trainer: Any = None) -> Run | None:
        if not self._closed and switched_on():
            self._ledger.forget_repeats()
            self._run = Run(self.config, self._ledger, dict.fromkeys((*self._parts, *reporting.PARTS)), trainer)
            self._run.handle("on_init_end", args, state, control, handed, ())
        return self._run

    def on_init_end(self, args: Any, state: Any, control: Any, guarded_trainer: Any = None, **handed: Any) -> None:
        self.close()  # one callback may serve several Trainers in turn
        self._closed = False
        self._start(args, state, control, handed, guarded_trainer)

    on_train_begin = _passed_on("on_train_begin")
    on_epoch_begin = _passed_on("on_epoch_begin")
    on_step_begin = _passed_on("on_step_begin")
    on_substep_end = _passed_on("on_substep_end")
    on_pre_optimizer_step = _passed_on("on_pre_optimizer_step")
    on_optimizer_step = _passed_on("on_optimizer_step")
    on_step_end = _passed_on("on_step_end")
    on_epoch_end = _passed_on("on_epoch_end")
    on_log = _passed_on("on_log", "logs")
    on_save = _passed_on("on_save")
    on_prediction_step = _passed_on("on_prediction_step")
    on_evaluate = _passed_on("on_evaluate", "metrics")
    on_predict = _passed_on("on_predict", "metrics")
    on_train_end = _passed_on("on_train_end")


class BatchGuardCallback(_Guards):
    """Checks every batch against the model before the forward pass."""

    _parts = batch.PARTS


class StepGuardCallback(_Guards):
    """Keeps bad updates from the weights, and reports runs that train nothing."""

    _parts = step.PARTS


class ResumeGuardCallback(_Guards):
    """Seals checkpoints, verifies a resume, and re-homes tensors to the model's device."""

    _parts = resume.PARTS


class MeshGuardCallback(_Guards):
    """Watches ranks, XLA devices and DataParallel replicas."""

    _parts = mesh.PARTS


class GuardCallback(_Guards):
    """All four guards: `Trainer(..., callbacks=[GuardCallback()])`."""

    _parts = (*resume.PARTS, *mesh.PARTS, *batch.PARTS, *step.PARTS)
