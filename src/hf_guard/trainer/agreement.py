"""Brings every rank's findings to every rank, so that they stop or skip together."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from hf_guard.findings import Finding

if TYPE_CHECKING:
    from hf_guard.trainer.run import Run

_MEETINGS = ("on_train_begin", "on_prediction_step", "on_evaluate", "on_predict", "on_save", "on_train_end")


class Agreement:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._pending: list[Finding] = []
        self._vote: Callable[[], bool] | None = None

    def add(self, findings: list[Finding]) -> None:
        if self._run.ranks.size == 1:
            self._run.publish(findings)
        else:
            self._pending += findings

    def settle(self) -> None:
        """Publish what every rank has found so far. All ranks call this together."""
        run = self._run
        mine, self._pending = self._pending, []
        ballots = run.ranks.exchange((mine, run.step_discarded))
        run.step_discarded = any(discarded for _, discarded in ballots)
        run.publish([finding for findings, _ in ballots for finding in findings])

    def before(self, event: str) -> None:
        """Called on several ranks only, before the parts see an event."""
        if event == "on_pre_optimizer_step" and self._vote:
            vote, self._vote = self._vote, None
            if vote():
                self.settle()

    def after(self, event: str) -> None:
        """Called on several ranks only, after the parts saw an event."""
        run = self._run
        if event == "on_step_begin":
            self._vote = run.ranks.start_vote(bool(self._pending) or run.step_discarded)
        elif event in _MEETINGS and run.ranks.start_vote(bool(self._pending))():
            self.settle()
