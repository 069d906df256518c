"""The backward pass and the optimizer's step: their events, and their way through the guard of steps."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from hf_guard.api import Loss
from hf_guard.common.hooks import has_gradient_hook, runs_library_code
from hf_guard.common.library import is_library
from hf_guard.common.optimizers import held, is_plain
from hf_guard.common.patches import method_replaced, replaced
from hf_guard.common.wrappers import inner_model
from hf_guard.recovery.bad_steps import NON_FINITE, BadSteps
from hf_guard.recovery.evidence import MicroStep
from hf_guard.recovery.steps import StepGuard, UserCode
from hf_guard.runtime.session import Session
from hf_guard.state.rng import RngState, rng_kept
from hf_guard.trainer import internals
from hf_guard.trainer.part import Method, Part


class Updates(Part):
    _guard: StepGuard | None = None
    _accelerator: Any = None
    _running: MicroStep | None = None
    _rng_state: RngState | None = None
    _in_users_loss = _backward_seen = _was_retried = _is_patched = False
    _judged = True
    _repaired_loss: Tensor | None = None
    _loss_before_step: Tensor | float = 0.0
    """Trainer's running sum for the log."""
    _logged_loss: float | None = None
    _flag_on_loss: Tensor | None = None

    def __init__(self, trainer: Trainer, session: Session) -> None:
        super().__init__(trainer, session)
        self.bad_steps = BadSteps(session)

    def after_train_begin(self) -> None:
        trainer, session = self.trainer, self.session
        if self._accelerator is not trainer.accelerator:
            self._is_patched = not is_library(trainer.accelerator.backward)
        self._user_code, self._loss_before_step = self._find_user_code(), 0.0
        guard = self._new_guard()
        session.agreement.when_together(self._agree_on_user_code)
        if self.run.config.checks(NON_FINITE.name):
            session.checks.states["NonFiniteSteps"] = "ran"
        if self._accelerator is not trainer.accelerator:  # a second try, with a smaller batch, keeps it
            self._accelerator = trainer.accelerator
            backward, clip = trainer.accelerator.backward, trainer.accelerator.clip_grad_norm_
            for name, method in (
                ("backward", partial(self._backward, backward, self.shielded(self._watched_backward, backward))),
                ("clip_grad_norm_", partial(self._clip, clip)),
            ):
                self.exit_stack.enter_context(method_replaced(trainer.accelerator, name, method))
        if not guard.retries:
            self.retire(self.before_pre_optimizer_step, *[self.between_steps] * (not guard.on_device))

    def around_training_step(self, proceed: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        session, guard = self.session, self._guard
        if guard is None or self._running:
            return proceed(model, inputs, *args, **kwargs)
        if self._judged or guard.evidence.number != session.step.number:
            if guard.optimizer is not self.trainer.optimizer:  # a callback has put another in its place
                guard.read_flags()
                guard = self._new_guard()
            self._judged = False
            guard.begin_step()
        kept = dict(inputs) if type(inputs) is dict else inputs  # the user's code may take fields out
        self._rng_state = None if guard.devices is None else RngState.now(guard.devices, self._rng_state)
        self._running = MicroStep(proceed, model, kept, args, kwargs, session.batch, self._rng_state)
        guard.evidence.micro_steps.append(self._running)
        self._backward_seen, self._repaired_loss = False, None
        try:
            loss = proceed(model, inputs, *args, **kwargs)
        finally:
            self._running = None
        if session.batch_is_filler and not self._backward_seen:
            session.step.discarded = True  # the user's own backward pass has given a gradient that must not count
        elif session.batch_is_filler and isinstance(loss, Tensor):
            loss = loss.new_zeros(())
        elif self._repaired_loss is not None and "training_step" not in self.run.user_overrides:
            loss = self._repaired_loss
        if getattr(loss, "ndim", 0) and session.checks.listens("on_unreduced_loss"):
            if loss.numel() == 1:  # `backward` has taken it as it is
                session.emit("on_unreduced_loss", self._loss_event(loss, guard.evidence.micro_steps[-1]))
            loss = loss.mean()
        session.step.losses.append(loss)
        return loss

    def around_compute_loss(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        """A backward pass within the user's loss, as in adversarial training, is not that of the step."""
        if "compute_loss" not in self.run.user_overrides or not (
            self.session.ranks.size > 1 or self.session.checks.listens("on_loss")
        ):
            self.retire(self.around_compute_loss)
        with replaced(self, "_in_users_loss", True):
            return proceed(*args, **kwargs)

    def before_pre_optimizer_step(self) -> None:
        """A retry comes before the callbacks, so that they see one gradient."""
        if self._guard and not self._judged and not self._running:
            self._was_retried = self._guard.retry(self._run_step_again)

    def after_pre_optimizer_step(self) -> None:
        session = self.session
        if self._guard and self.run.in_step and not self._running:
            self._judged = True
            if session.checks.listeners["on_gradients"] and not session.step.left_out:
                session.emit("on_gradients", session.step)
            self._guard.before_update()

    def after_optimizer_step(self) -> None:
        if (guard := self._guard) and self.run.in_step and not self._running:
            if guard.this_step:
                guard.close()
            if not self.session.step.discarded and not getattr(self.run.optimizer, "step_was_skipped", False):
                self.session.emit("on_update", self.session.step)

    def between_steps(self, proceed: Method, running_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Flags that are still on the device are read where Trainer waits for it anyway."""
        guard, control = self._guard, self.trainer.control
        if guard is None:
            return proceed(running_loss, *args, **kwargs)
        ends = control.should_training_stop or self.run.state.epoch >= self.run.state.num_train_epochs
        if guard.any_unread_bad is None:
            if ends or control.should_log or control.should_evaluate or control.should_save:
                guard.read_flags()
            if self._was_retried:  # Trainer has added up the losses of the first try
                self._was_retried, losses = False, filter(math.isfinite, self.session.step.losses)
                running_loss.copy_(sum(losses, torch.zeros_like(running_loss) + self._loss_before_step))
            result = proceed(running_loss, *args, **kwargs)
            if guard.retries:
                self._loss_before_step = running_loss.clone()
            return result
        # On XLA even that would be a read more, so the flag rides on the loss that Trainer is going to log.
        if guard.any_unread_bad is not self._flag_on_loss:  # twice, as at an epoch's end, would be a new graph
            self._flag_on_loss = guard.any_unread_bad
            running_loss.masked_fill_(guard.any_unread_bad, math.nan)
        self._logged_loss, logs = None, control.should_log
        result = proceed(running_loss, *args, **kwargs)
        if logs and self._logged_loss is not None:
            if math.isfinite(self._logged_loss):
                guard.forget_flags()
            else:
                guard.read_flags()
                running_loss.zero_()  # Trainer subtracts it from itself, which leaves NaN in every later log
        if ends:
            guard.read_flags()
        return result

    def around_log(self, proceed: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._guard and isinstance(logs.get("loss"), float) and not self.run.in_step:
            self._logged_loss = logs["loss"]
            if self.bad_steps.loss_hidden and self._guard.any_unread_bad is None:
                logs["loss"], self.bad_steps.loss_hidden = math.nan, False
        return proceed(logs, *args, **kwargs)

    def before_train_end(self) -> None:
        self.read_flags()  # of a run that ran out of data
        self.close()

    def read_flags(self) -> None:
        """Learn of every step that the device has held back. All ranks call this together."""
        if self._guard:
            self._guard.read_flags()

    def close(self) -> None:
        if self._guard:
            self._guard.close()
        self._guard = None

    def _new_guard(self) -> StepGuard:
        self.close()
        self.run.optimizer = self.trainer.optimizer
        waits = internals.waits_for_each_loss(self.trainer) and "looping" not in self.run.overrides
        self._guard = StepGuard(self.session, self.bad_steps, self._user_code, trainer_waits=waits)
        return self._guard

    def _agree_on_user_code(self) -> None:
        self._user_code = UserCode(*map(any, zip(*self.session.ranks.exchange(self._user_code), strict=True)))
        if self._guard:
            self._guard.allow_for(self._user_code)

    def _find_user_code(self) -> UserCode:
        run, trainer = self.run, self.trainer
        own = list(run.model.parameters())
        hooked = any(map(has_gradient_hook, own))
        outside_norm = not run.updates_in_backward and not set(map(id, held(run.optimizer))) <= set(map(id, own))
        callbacks = internals.callbacks_with(trainer, "on_pre_optimizer_step")
        before_norm = hooked or "training_step" in run.overrides or self.session.checks.listens("on_gradients")
        on_the_way = (
            run.user_overrides & {"compute_loss", "training_step", "updating"}
            or callable(trainer.compute_loss_func)
            or self._is_patched
            or not all(map(runs_library_code, (run.model, inner_model(run.model))))
            or internals.callbacks_with(trainer, "on_substep_end")
            or not (run.updates_in_backward or is_plain(run.optimizer))
        )
        return UserCode(
            before_norm=before_norm or run.backend.lacks_ddp(trainer.model_wrapped),
            after_norm=bool(outside_norm or callbacks or "updating" in run.overrides),
            after_loss=bool(on_the_way or hooked or callbacks),
        )

    def _backward(self, plain: Method, watched: Method, *args: Any, **kwargs: Any) -> Any:
        session, self._backward_seen = self.session, True
        irregular = session.step.discarded or session.batch_is_filler or session.agreement.stopping
        unreduced = getattr(args[0] if args else kwargs.get("loss"), "ndim", 0)
        return (watched if irregular or unreduced or session.checks.listeners["on_loss"] else plain)(*args, **kwargs)

    def _watched_backward(self, proceed: Method, loss: Any, *args: Any, **kwargs: Any) -> Any:
        session, running = self.session, self._running
        if self._guard is None or running is None:
            return proceed(loss, *args, **kwargs)
        event = self._loss_event(loss, running)
        if getattr(loss, "ndim", 0) and loss.numel() != 1 and kwargs.get("gradient") is None and not self._is_patched:
            session.emit("on_unreduced_loss", event)
        if not self._in_users_loss:
            session.emit("on_loss", event)
        if event.value is not loss:
            self._repaired_loss = event.value.detach() / event.divided_later_by
        factor = self._guard.loss_factor(is_of_the_step=not self._in_users_loss)
        return proceed(event.value if factor is None else event.value * factor, *args, **kwargs)

    def _loss_event(self, loss: Any, running: MicroStep) -> Loss:
        trainer = self.trainer
        items = running.args[0] if running.args else running.kwargs.get("num_items_in_batch")
        return Loss(
            loss,
            running.inputs,
            items,
            internals.micro_batches_in_step(trainer),
            averaged_by_trainer=not internals.leaves_averaging_to_loss(trainer, items),
            divided_later_by=internals.divisor_in_backward(trainer),
            only_library_code=not self._user_code.after_loss,
            must_be_scalar=internals.adds_losses_in_place(trainer) and "own_loop" not in self.run.user_overrides,
        )

    def _clip(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        """The first norm that is taken after the step's last backward pass is Trainer's."""
        step = self.session.step
        if step.left_out:
            return torch.zeros(())
        norm = proceed(*args, **kwargs)
        if step.grad_norm is None and not self._running:
            step.grad_norm = norm
        return norm

    def _run_step_again(self) -> None:
        """What Trainer has done since the step began, from the same random states."""
        assert self._guard
        session, trainer, step, evidence = self.session, self.trainer, self.session.step, self._guard.evidence
        micro_steps, evidence.micro_steps, logged_norm = evidence.micro_steps, [], step.grad_norm
        step.losses, step.grad_norm = [], None
        with rng_kept(self._guard.devices or ()):
            for each in micro_steps:
                assert each.rng_state
                each.rng_state.restore()
                with (
                    internals.accumulating(trainer, each.model, is_last=each is micro_steps[-1]),
                    replaced(session, "batch", each.batch),
                ):
                    self.around_training_step(each.method, each.model, each.inputs, *each.args, **each.kwargs)
            norm = internals.clip_gradients(trainer, micro_steps[-1].model)
        if isinstance(logged_norm, Tensor) and isinstance(norm, Tensor):
            logged_norm.copy_(norm)
