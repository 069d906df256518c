"""Takes a diverged run back to before the trouble, within the same call of `train`.

All ranks judge the same numbers, the mean of their losses, at the same steps. So they decide alike without a vote, and
a run that is killed and resumed decides as the unbroken one.
"""

import os
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_guard.api import Finding, GuardError, Rollback, Step, StepRecord, describe, listing, plural
from hf_guard.api.loss_window import FEWEST_STEPS_HIGH, LOSS_DIVERGED, STEPS_HIGH, LossWindow, Rise
from hf_guard.checkpoints import layout
from hf_guard.common.patches import replaced
from hf_guard.common.signals import pass_on_if_from_signal
from hf_guard.common.wrappers import has_shards
from hf_guard.recovery.rollback_plan import CANNOT_ROLL_BACK, ROLLED_BACK, Journal, account_of, first_in_doubt, plan
from hf_guard.runtime.history import History
from hf_guard.trainer import internals
from hf_guard.trainer.history import StepHistory
from hf_guard.trainer.part import Method, Part
from hf_guard.trainer.reentry import Reentry, StartingPoint
from hf_guard.trainer.resuming import Resuming
from hf_guard.trainer.saving import Saving
from hf_guard.trainer.updates import Updates

_STEPS_BETWEEN_READS = 10
_SETTINGS = ("seed", "learning_rate", "max_steps", "num_train_epochs", "train_batch_size", "world_size")


class _LeaveLoop(BaseException):
    """No `except Exception` of the user's is to catch it."""


class Rollbacks(Part):
    codes = (ROLLED_BACK, CANNOT_ROLL_BACK)
    _sees_loop = False
    _start: StartingPoint | None = None
    _reentry: Reentry | None = None
    _last_words: Finding | None = None
    _seen: Step | None = None

    def __init__(self, history: StepHistory, updates: Updates, saving: Saving, resuming: Resuming) -> None:
        super().__init__(updates.trainer, updates.session)
        self._step_history = history
        self.active = self.run.config.on_divergence == "rollback"
        self._updates, self._bad_steps, self._saving, self._resuming = updates, updates.bad_steps, saving, resuming
        self._points: dict[int, str | None] = {}
        """The steps that the run could go back to, each with the checkpoint that was the best one then."""
        self._rates: list[tuple[dict[str, Any], Any, Any]] = []

    def open(self) -> None:
        self.retire(self.before_epoch_begin, self.between_steps, self.before_train_end)  # until training begins

    def close(self) -> None:
        self.after_optimizer_step()
        self._drop_start()

    def around_train(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        """Finishes a rollback that a kill has cut short, before a checkpoint is chosen."""
        self.session.agreement.join(patiently=True)
        run_folder = Path(self.run.args.output_dir)
        if (journal := Journal.read(run_folder)) is None:
            return proceed(*args, **kwargs)
        journal.set_aside(run_folder)
        abandoned = {(run_folder / name).resolve() for name in journal.abandoned}
        target = str(layout.folder_at(run_folder, journal.back_to)) if journal.back_to else None

        def redirected(value: Any) -> Any:
            return target if isinstance(value, str | os.PathLike) and Path(value).resolve() in abandoned else value

        return proceed(*map(redirected, args), **{name: redirected(value) for name, value in kwargs.items()})

    def around_inner_training_loop(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        self._run_folder = Path(internals.run_folder(self.trainer, kwargs.get("trial")))
        self._resumed_from, self._sees_loop = kwargs.get("resume_from_checkpoint"), True
        try:
            while True:
                try:
                    return proceed(*args, **kwargs)
                except _LeaveLoop:
                    pass
                kwargs["resume_from_checkpoint"] = self._load_target()
        finally:
            self.after_epoch_begin()

    def before_train_begin(self) -> None:
        if self._reentry:
            self._or_stop(self._reentry.restore)
        state = self.trainer.state
        stamp = layout.stamp_in(vars(state)).get("rollback", {}) if state.global_step else {}
        self._window = LossWindow(STEPS_HIGH, self.run, stamp.get("losses"))
        self._history, self._unread = History(copies=True), list[StepRecord]()
        self._rows: deque[StepRecord] = deque(maxlen=4 * STEPS_HIGH)
        self._bad_steps.streak, self._bad_steps.deferred = stamp.get("bad_steps", 0), None
        if not self._reentry and self._sees_loop:
            self._first_step = state.global_step
            self._points = {**dict(stamp.get("points", ())), state.global_step: state.best_model_checkpoint}
            journal, rollbacks = Journal.read(self._run_folder), stamp.get("rollbacks", [])
            if journal and (journal.settings, journal.back_to) == (self._settings(), state.global_step):
                rollbacks = max(rollbacks, journal.rollbacks, key=len)
            self.run.rollbacks[:] = [Rollback(*each) for each in rollbacks]

    def hide_train_begin(self) -> None:
        if self._reentry:
            self._reentry.hide_from_callbacks()

    def show_callbacks(self) -> None:
        if self._reentry:
            self._reentry.after_train_begin()

    def after_train_begin(self) -> None:
        if self._last_words:
            Journal.remove(self._run_folder)
            return self._report(self._last_words)
        if reason := next(filter(None, self.session.ranks.exchange(self._obstacle())), None):
            return self._give_up(reason)
        self._bad_steps.defers_stop = True
        if not self.run.rollbacks:
            self.retire(self.around_training_step, self.after_optimizer_step, self.around_log)
        elif not self._reentry:
            self.run.note(f"The run goes on as its last rollback planned: {account_of(self.run.rollbacks[-1])}.")
        if self.run.args.should_save and self.run.rollbacks:
            Journal(self._settings(), self.run.step, [*self.run.rollbacks], []).write(self._run_folder)
        elif self.run.args.should_save:
            Journal.remove(self._run_folder)

    def before_epoch_begin(self) -> None:
        if self._reentry:
            return self._reentry.before_epoch_begin()
        self.retire(self.before_epoch_begin, self.after_epoch_begin)
        self._drop_start()
        if not self._resumed_from or self.run.args.save_only_model:
            reason = None
            try:
                self._start = StartingPoint(self.trainer, self.run, self._run_folder)
            except OSError as error:
                pass_on_if_from_signal(error)
                reason = f"the state before the first step could not be written ({error})"
            if reason := next(filter(None, self.session.ranks.exchange(reason)), None):
                self._give_up(reason)

    def after_epoch_begin(self) -> None:
        if self._reentry:
            self._reentry.close()
            self._reentry = None
            self.retire(self.before_epoch_begin, self.after_epoch_begin)

    def around_training_step(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        step, rollbacks = self.session.step, self.run.rollbacks
        if any(each.first_left_out <= step.number <= each.last_left_out for each in rollbacks):
            step.left_out = True
            internals.forget_overflow(self.trainer.optimizer)
            return torch.zeros((), device=self.run.args.device)
        if rollbacks and rollbacks[-1].rate_factor != 1 and not self._rates:
            # Only while the step lasts, so that every kind of schedule goes on from its own last value.
            for group in self.trainer.optimizer.param_groups:
                if (rate := group.get("lr")) is not None:
                    group["lr"] = rate * rollbacks[-1].rate_factor
                    self._rates.append((group, rate, group["lr"]))
        return proceed(*args, **kwargs)

    def after_optimizer_step(self) -> None:
        while self._rates:
            group, rate, lowered = self._rates.pop()
            if group["lr"] is lowered:
                group["lr"] = rate

    def around_log(self, proceed: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.run.rollbacks and "loss" in logs and isinstance(logs.get("learning_rate"), float):
            logs["learning_rate"] *= self.run.rollbacks[-1].rate_factor
        return proceed(logs, *args, **kwargs)

    def between_steps(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        state, control, step = self.trainer.state, self.trainer.control, self.session.step
        if step is not self._seen and step.number == state.global_step:
            self._seen = step
            if step.left_out:
                control.should_log = False
                internals.leave_step_out_of_logged_mean(self.trainer)
            elif step.losses:
                self._unread += self._history.add(step, None)
        is_last, may_save = state.global_step >= state.max_steps, control.should_save or control.should_evaluate
        was_stopped = control.should_training_stop and not is_last  # as before a pre-emption, which must be obeyed
        if is_last or may_save or self._bad_steps.deferred or state.global_step % _STEPS_BETWEEN_READS == 0:
            self._read()
            if not was_stopped or self._bad_steps.deferred:
                self._judge(is_last)
            self._prepare_save(is_last)
        result = proceed(*args, **kwargs)
        if may_save:
            self._note_save()
            if control.should_training_stop and not (was_stopped or is_last):  # by early stopping
                self._judge(is_last=True)
        return result

    def before_train_end(self) -> None:
        if self.run.args.should_save:
            Journal.remove(self._run_folder)
        self._saving.release()

    def _obstacle(self) -> str | None:
        run = self.run
        if not self._sees_loop or "own_loop" in run.user_overrides:
            return "its loop is not Trainer's own, or began without the guard"
        if run.backend.lazy:
            return "on XLA the loss of single steps is not read"
        if run.args.ignore_data_skip:
            return "with ignore_data_skip, Trainer does not return to the same batches"
        if run.updates_in_backward and not run.backend.owns_optimizer:
            return "this optimizer changes the weights during the backward pass, and saves no state"
        if run.shards_weights and not (run.backend.owns_optimizer or has_shards(run.model)):
            return "the first FSDP cannot be loaded again in the middle of a run (use FSDP2)"
        return None

    def _give_up(self, reason: str) -> None:
        self.active = self._bad_steps.defers_stop = False
        self._saving.keep(())
        self._drop_start()
        self.on_change()
        message = describe(f"This run cannot roll back: {reason}.")
        self._report(Finding(CANNOT_ROLL_BACK.name, "warned", message, CANNOT_ROLL_BACK.fix))

    def _read(self) -> None:
        self._updates.read_flags()
        records, self._unread = self._unread + self._history.read(), []
        if records and self.session.ranks.size > 1:
            own = torch.tensor([each.loss for each in records], device=self.run.args.device)
            means = self.trainer.accelerator.reduce(own, "mean").tolist()
            records = [each._replace(loss=mean) for each, mean in zip(records, means, strict=True)]
        self._rows.extend(records)
        self._window.add(records)

    def _judge(self, is_last: bool) -> None:
        rises = self._window.rises(self._window.due(ahead=FEWEST_STEPS_HIGH if is_last else None))
        rise = next(rises, None) if self.run.config.checks(LOSS_DIVERGED.name) else None
        stop = Finding(LOSS_DIVERGED.name, "raised", rise.sentence if rise else "", LOSS_DIVERGED.fix)
        if deferred := self._bad_steps.deferred:
            (began, stop), self._bad_steps.deferred = deferred, None
            began = min([began, *self._window.suspects(), *([rise.step] if rise else [])])
            rise = Rise(began, stop.step or began, True, stop.message.partition("\n")[0])
        if rise is None:
            return
        self._step_history.read_first(self._report)  # the checks name the divergence before it is undone
        if (target := self._choose_target(rise.step)) is not None:
            self._or_stop(self._decide, rise, target, stop)
            raise _LeaveLoop
        message = describe(f"{rise.sentence} No sound checkpoint from before step {rise.step} is left to go back to.")
        self._report(Finding(CANNOT_ROLL_BACK.name, "warned", message, CANNOT_ROLL_BACK.fix), *[stop] * bool(deferred))

    def _points_before(self, step: int) -> list[int]:
        """Newest first. A checkpoint is known to be sound only once a later step has had a sound loss."""
        sound = max((each.number for each in self._window.steps if each.number < step), default=0)
        sound = min(sound, first_in_doubt(step, self.run.state.max_steps))
        sound = max([sound, *(each.back_to + 1 for each in self.run.rollbacks[-1:])])
        start = [self._start.step] if self._start else []
        saved = [] if self.run.args.save_only_model else [each for each in self._points if 0 < each < sound]
        return sorted({*start, *saved}, reverse=True)

    def _choose_target(self, step: int) -> int | None:
        for point in self._points_before(step):
            folder = self._folder_at(point)
            found = self._resuming.inspect(folder) if folder else None
            if (self._start and point == self._start.step) or (found and found.condition == "whole"):
                self._resuming.checkpoint = found
                return point
        return None

    def _decide(self, rise: Rise, target: int, stop: Finding) -> None:
        run, rollbacks, self._target = self.run, self.run.rollbacks, target
        abandoned = [layout.folder_at(self._run_folder, step).name for step in self._points if step > target]
        self._points = {step: best for step, best in self._points.items() if step <= target}
        if is_over := len(rollbacks) >= run.config.max_rollbacks:
            headline = f"{rise.sentence} After {plural(len(rollbacks), 'rollback')}, the run stops."
            tried = "; then ".join(map(account_of, rollbacks))
            message = describe(headline, tried=tried, model=f"holds the sound weights of step {target}")
            self._last_words = replace(stop, message=message, step=rise.step, rank=None, split="train")
        else:
            rollbacks.append(plan(rise, run.step, target, rollbacks, run.state.max_steps))
        journal = Journal(self._settings(), target, [*rollbacks], abandoned)
        if run.args.should_save:
            journal.write(self._run_folder)
            journal.set_aside(self._run_folder)
        self._report(*[] if is_over else [self._finding(rise, rollbacks[-1], abandoned)])

    def _finding(self, rise: Rise, rollback: Rollback, abandoned: list[str]) -> Finding:
        first, last = rollback.first_left_out, rollback.last_left_out
        own = [int(row) for each in self._rows if first <= each.number <= last for row in each.rows]
        rows = [row for of_rank in self.session.ranks.exchange(own) for row in of_rank]
        unseen = f", and those of the steps after {rollback.noticed_at}" * (last > rollback.noticed_at)
        message = describe(
            f"{rise.sentence} It goes {account_of(rollback)}.",
            rows=f"left out: {listing(rows, 16)}{unseen}" if rows else None,
            rate="unchanged" if rollback.rate_factor == 1 else None,
            saved=f"set aside: {listing(abandoned)}" if abandoned else None,
        )
        return Finding(ROLLED_BACK.name, "repaired", message, ROLLED_BACK.fix, rise.step, None, "train", None, (*rows,))

    def _load_target(self) -> str | None:
        """What Trainer's `train` does before it enters the loop."""
        start = self._start if self._start and self._start.step == self._target else None
        self._reentry, folder = self._or_stop(Reentry, self.trainer, self.run, start), self._folder_at(self._target)
        if folder and not start:
            with replaced(self.run, "in_train", False):
                self._or_stop(internals.load_weights_before_loop, self.trainer, str(folder))
        return str(folder) if folder else None

    def _prepare_save(self, is_last: bool) -> None:
        """Keeps a point before each step that may yet turn out to be where the trouble began."""
        doubts = [*self._window.suspects(), self.run.step + 1 - self._bad_steps.streak]
        needed = {point for step in doubts for point in self._points_before(step)[:1]}
        self._points = {step: best for step, best in self._points.items() if step >= min(needed, default=0)}
        if self._start and self._start.step not in needed:
            self._drop_start()
        folders = [each for step in needed for each in (self._folder_at(step), self._points.get(step)) if each]
        self._saving.keep(() if is_last else list(map(Path, folders)))
        self._saving.stamp["rollback"] = {
            "rollbacks": list(map(list, self.run.rollbacks)),
            "points": list(map(list, self._points.items())),
            "losses": self._window.to_json(),
            "bad_steps": self._bad_steps.streak,
        }

    def _note_save(self) -> None:
        """A subclass may have saved nothing, or elsewhere."""
        saves, folder = self.run.args.should_save, layout.folder_at(self._run_folder, self.run.step)
        stamp = layout.stamp_in(layout.read_trainer_state(folder)) if saves else {}
        if self.session.ranks.any(stamp.get("rollback") == self._saving.stamp["rollback"]):
            self._points[self.run.step] = self.trainer.state.best_model_checkpoint
            if saves and not self.run.args.save_only_model:
                Journal.remove(self._run_folder)

    def _folder_at(self, step: int) -> Path | None:
        if step == self._first_step:
            return Path(self._resumed_from) if self._resumed_from else None
        return layout.folder_at(self._run_folder, step) if step else None

    def _settings(self) -> list[Any]:
        return [getattr(self.run.args, name) for name in _SETTINGS]

    def _drop_start(self) -> None:
        if self._start:
            self._start.close()
        self._start = None

    def _report(self, *findings: Finding) -> None:
        """All ranks have the same, and meet here."""
        self.session.report(*findings)
        self.session.agreement.settle()

    def _or_stop(self, action: Method, *args: Any) -> Any:
        """A run that is half-way back must not train on, as it would after any other error of the guard's."""
        try:
            return action(*args)
        except GuardError:
            raise
        except Exception as error:
            pass_on_if_from_signal(error)
            message = describe(f"The rollback failed with {error!r}.")
            finding = Finding(CANNOT_ROLL_BACK.name, "raised", message, CANNOT_ROLL_BACK.fix)
            raise self.session.stop_alone([finding], error) or error from error
