"""What a check is, and the events that it can listen to. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from hf_guard.api.events import (
    CheckpointFolder,
    Copy,
    Evaluation,
    Failure,
    Forward,
    HostBatch,
    LoaderPass,
    Loss,
    Meeting,
    Prediction,
    Step,
    StepRecord,
)
from hf_guard.api.run import Run
from hf_guard.config import nearest
from hf_guard.findings import Code, Finding, describe
from hf_guard.findings.codes import ACTIONS, Response

Findings = Iterable[Finding]


class Check:
    """Declares its codes, defines the events that it needs, and yields findings from them.

    A class is made anew for each call of `train`, `evaluate` or `predict`. A finding that is `raised` stops all ranks.
    One that is `skipped` leaves out its rows if it comes from `on_batch`, and else the current step.
    """

    codes: ClassVar[Sequence[Code]] = ()
    run: Run
    """Set before the first event."""
    _state_until_retired: ClassVar[str] = "ran"
    _retire: Callable[["Check", Sequence[str], str], None]
    _listen: Callable[["Check", str], None]

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if name.startswith("on_") and name not in EVENTS:
                raise TypeError(f"{cls.__name__}.{name} is no event. Did you mean {nearest(name, EVENTS)}?")

    def finding(
        self,
        message: str,
        *,
        code: Code | None = None,
        action: Response | None = None,
        fix: str | None = None,
        field: str | None = None,
        rows: Iterable[int] = (),
        split: str | None = None,
        step: int | None = None,
        **details: str | None,
    ) -> Finding:
        """A finding of this check's first code, or of `code`. Each of `details`, such as `cause`, adds a line.

        `action` is for a finding that is more or less certain than its code's usual ones.
        """
        code = code or self.codes[0]
        text, done = describe(message, **details), ACTIONS[action or code.action]
        return Finding(code.name, done, text, fix or code.fix, step, None, split, field, tuple(rows))

    def retire(self, *events: str) -> None:
        """Hear no more of these events, or of any if none is named, for the rest of this call."""
        self._retire(self, events, "retired")

    def listen_again(self, event: str) -> None:
        """Undo `retire` for one event."""
        self._listen(self, event)

    def does_not_apply(self) -> None:
        """Retire, and have the summary say that this run has nothing for the check to look at."""
        self._retire(self, (), "not applicable")

    def on_prepare(self) -> Findings | None:
        """Training has its model, which is not wrapped yet. The optimizer may be missing."""

    def on_optimizer_created(self) -> Findings | None:
        """The optimizer exists, and the model is about to be wrapped for several devices."""

    def on_weights_loaded(self, checkpoint: CheckpointFolder) -> Findings | None:
        """Trainer has loaded weights, for a resume or for `load_best_model_at_end`."""

    def on_resume(self, checkpoint: CheckpointFolder) -> Findings | None:
        """Everything has been loaded. `on_train_begin` comes next."""

    def on_train_begin(self) -> Findings | None:
        """Every callback has had its own `on_train_begin`."""

    def on_loader_pass(self, start: LoaderPass) -> Findings | None:
        """An epoch's first batch is about to be fetched."""

    def on_batch(self, batch: HostBatch) -> Findings | None:
        """A training or evaluation batch is due. All batches of a step come before `on_step_begin`."""

    def on_step_begin(self, step: Step) -> Findings | None:
        """The first forward pass of a step is about to run."""

    def on_copy(self, copy: Copy) -> Findings | None:
        """A batch has been copied to a device."""

    def on_forward(self, call: Forward) -> Findings | None:
        """The model has been called. This costs a hook in each step, so retire from it early."""

    def on_unreduced_loss(self, loss: Loss) -> Findings | None:
        """The loss is no scalar. This comes before `on_loss`, but after the backward pass if it has only one entry."""

    def on_loss(self, loss: Loss) -> Findings | None:
        """The backward pass is about to run."""

    def on_gradients(self, step: Step) -> Findings | None:
        """The gradients are final, and the optimizer is about to step."""

    def on_update(self, step: Step) -> Findings | None:
        """A step has reached the optimizer. Its gradients are still there."""

    def on_log(self, logs: dict[str, Any]) -> Findings | None:
        """Trainer has read the device, and is about to log these numbers."""

    def on_history(self, steps: Sequence[StepRecord]) -> Findings | None:
        """The steps since the last such event have been read from the device."""

    def on_rank_save(self, checkpoint: CheckpointFolder) -> Findings | None:
        """This rank has written its random state into a checkpoint, and may add files of its own."""

    def on_save(self, checkpoint: CheckpointFolder) -> Findings | None:
        """A checkpoint has been written, and is about to be sealed."""

    def on_epoch_end(self) -> Findings | None:
        """An epoch is over."""

    def on_train_end(self) -> Findings | None:
        """Training is over."""

    def on_eval_begin(self, evaluation: Evaluation) -> Findings | None:
        """An evaluation or a prediction begins, alone or within training."""

    def on_prediction(self, prediction: Prediction) -> Findings | None:
        """An evaluation batch has been run."""

    def on_eval_end(self, evaluation: Evaluation) -> Findings | None:
        """The metrics are there, and have not been logged."""

    def on_ranks_share(self, meeting: Meeting) -> Findings | None:
        """On several ranks: put what is to be compared into `meeting.mine`."""

    def on_ranks_compare(self, meeting: Meeting) -> Findings | None:
        """On several ranks: `meeting.everyone` has arrived."""

    def on_error(self, failure: Failure) -> Findings | None:
        """An error is ending the call."""


EVENTS = tuple(name for name in vars(Check) if name.startswith("on_"))
