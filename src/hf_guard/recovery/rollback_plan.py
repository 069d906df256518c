"""What a rollback leaves out, and the journal through which it outlives a kill."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hf_guard.api import Code, Rollback
from hf_guard.api.loss_window import Rise
from hf_guard.checkpoints import layout
from hf_guard.common.signals import tolerating

ROLLED_BACK = Code(
    "step.rolled-back",
    "repair",
    meaning="The run diverged under `on_divergence=rollback`.",
    response="Goes back to the newest checkpoint from before the trouble, leaves out the steps around it, and trains "
    "on. From the second time it also lowers the learning rate. After `max_rollbacks` it stops, with the sound "
    "weights loaded.",
    fix="Look at the rows that were left out. If they are sound, lower learning_rate or add warm-up.",
    bad="TrainingArguments(learning_rate=1e-2, max_grad_norm=0)",
    good="TrainingArguments(learning_rate=1e-4, warmup_steps=100)",
)
CANNOT_ROLL_BACK = Code(
    "step.cannot-roll-back",
    meaning="`on_divergence=rollback` was asked for, but this run cannot go back.",
    response="Warns, before the first step wherever that can be known. A divergence is then reported as by default.",
    fix="Remove the cause, or resume by hand from a checkpoint before the trouble.",
    bad="TrainingArguments(ignore_data_skip=True)",
    good="TrainingArguments()",
)

JOURNAL = "hf_guard_rollbacks.json"
_LOWERS_RATE_BY = 3


def first_in_doubt(diverged_at: int, max_steps: int) -> int:
    """The harm is done some steps before the loss shows it."""
    return diverged_at - min(5, 1 + max_steps // 60)


def plan(rise: Rise, noticed_at: int, back_to: int, earlier: Sequence[Rollback], max_steps: int) -> Rollback:
    """A short run can spare fewer steps. Each further rollback leaves out twice as many."""
    after = min(30, 1 + max_steps // 20) << len(earlier)
    first = max(back_to + 1, first_in_doubt(rise.step, max_steps))
    last = min(max_steps, max(rise.step + after, rise.known_until))
    return Rollback(rise.step, noticed_at, back_to, first, last, 1 / _LOWERS_RATE_BY ** len(earlier))


def account_of(rollback: Rollback) -> str:
    rate = f", at {rollback.rate_factor:.3g} times the learning rate" if rollback.rate_factor != 1 else ""
    return f"back to step {rollback.back_to}, without steps {rollback.first_left_out} to {rollback.last_left_out}{rate}"


class Journal(NamedTuple):
    """Lies in the run's folder from the decision to go back until the next checkpoint, which then holds the same."""

    settings: list[Any]
    """Those by which the same run is known when it starts again from step 0."""
    back_to: int
    rollbacks: list[Any]
    abandoned: list[str]
    """The checkpoints that are still to be set aside."""

    @classmethod
    def read(cls, run_folder: Path) -> "Journal | None":
        with tolerating(OSError, ValueError, TypeError):
            return cls(**json.loads((run_folder / JOURNAL).read_text(encoding="utf-8-sig")))
        return None

    def write(self, run_folder: Path) -> None:
        draft = run_folder / f"_{JOURNAL}"
        run_folder.mkdir(parents=True, exist_ok=True)
        with draft.open("w") as file:
            json.dump(self._asdict(), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(run_folder / JOURNAL)

    def set_aside(self, run_folder: Path) -> None:
        for folder in layout.checkpoints_in(run_folder):
            if folder.name in self.abandoned:
                layout.set_aside(folder, "_abandoned")

    @staticmethod
    def remove(run_folder: Path) -> None:
        with tolerating(OSError):
            (run_folder / JOURNAL).unlink()
