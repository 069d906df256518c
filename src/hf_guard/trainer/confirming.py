"""Runs a step on a batch that may be faulty: how closely it is watched, and how it is run again without bad rows."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_guard.common.signals import pass_on_if_from_signal
from hf_guard.findings import GuardError, listing
from hf_guard.limits.confirmation import Confirmation, StepStopped
from hf_guard.limits.fault import Fault
from hf_guard.limits.fields import map_tensors
from hf_guard.recovery.rows import BatchPolicy, PendingBatch
from hf_guard.runtime.session import Session
from hf_guard.state.rng import RngState
from hf_guard.trainer import internals
from hf_guard.trainer.accumulation import Accumulation, StepCall, copy_of
from hf_guard.trainer.forwards import outermost
from hf_guard.trainer.route import Route

_MOST_FIELDS_TRACED = 64
_ABOUT_AN_INDEX = re.compile("out of (range|bounds)|must be (smaller than num_classes|non-negative)")


class Confirming:
    def __init__(self, trainer: Trainer, session: Session, policy: BatchPolicy, route: Route) -> None:
        self._trainer, self._session, self._run, self._policy = trainer, session, session.run, policy
        self._route = route
        self._accumulation: Accumulation | None = None
        self._traced_fields: set[str] = set()

    def before_counting(self, pending: PendingBatch) -> None:
        """Rows that are left out now are not in Trainer's `num_items_in_batch`."""
        is_final = self._route.is_direct(True, afresh=True)
        if is_final and not internals.callbacks_with(self._trainer, "on_step_begin", "on_substep_end"):
            self._policy.handle_on_host(pending)

    def training_step(self, call: StepCall, inputs: Any, window: list[PendingBatch], pending: PendingBatch) -> Any:
        session, is_first = self._session, pending is window[0]
        if is_first or self._accumulation is None or self._accumulation.window is not window:
            self._accumulation = Accumulation(self._trainer, session, window)
        accumulation = self._accumulation
        recount = partial(accumulation.recount, call, pending)
        if is_first and any(each.discarded for each in window):
            recount()
        loss = self._confirmed(partial(accumulation.run, call, pending), call.model, inputs, pending, recount)
        if session.ranks.size == 1 and pending is window[-1] and all(each.discarded for each in window):
            session.step.discarded = True
        return loss

    def prediction_step(self, call: StepCall, pending: PendingBatch) -> Any:
        return self._confirmed(call, call.model, pending.inputs, pending, lambda: None)

    def _confirmed(
        self,
        run: Callable[[Any], Any],
        model: nn.Module,
        inputs: Any,
        pending: PendingBatch,
        recount: Callable[[], None],
    ) -> Any:
        batch, limits = pending.batch, self._run.limits
        if batch.suspicions and batch.training and limits.in_use:
            limits.suspect(batch)  # a callback may have changed the model since the fetch
        if (
            limits.in_use
            and not pending.unseen
            and not self._route.is_direct(batch.training, afresh=bool(batch.suspicions))
        ):
            return self._watched(run, model, inputs, pending, recount)
        rounds = pending.rounds
        self._policy.handle_on_host(pending)
        if pending.rounds == rounds:
            return run(inputs)
        recount()
        return run(pending.inputs)

    def _watched(
        self,
        run: Callable[[Any], Any],
        model: nn.Module,
        inputs: Any,
        pending: PendingBatch,
        recount: Callable[[], None],
    ) -> Any:
        """A suspect batch, or one with a new field, is watched closely. Of others, only what reaches the tables is."""
        policy, limits, batch, alone = self._policy, self._run.limits, pending.batch, self._session.ranks.size == 1
        # A step can be given up only where no other rank waits inside it, and made anew only from the loader's batch.
        repeatable = (
            alone
            and inputs is pending.inputs
            and bool(batch.fields)
            and not self._run.backend.updates_in_backward(self._run.optimizer)
        )
        learns = batch.training and not self._traced_fields.issuperset(batch.fields) and self._may_trace()
        closely, unexplained = bool(batch.suspicions) or learns, None
        while True:
            if closely:  # the user's code may change the tensors in place
                batch.fields = map_tensors(batch.fields, lambda _, tensor: tensor.detach().clone())
            given, rng_state = copy_of(inputs), RngState.now() if closely and policy.action == "skipped" else None
            confirmation = Confirmation(self._run, batch, partial(self._respond, pending, repeatable))
            try:
                eager = torch.compiler.set_stance("force_eager") if unexplained else nullcontext()
                with eager, self._watch(confirmation, model, inputs, closely):
                    result = run(inputs)
                break
            except Exception as error:
                pass_on_if_from_signal(error)
                confirmed = self._behind(error, confirmation.confirmed, pending, repeatable)
                if confirmed and not alone:
                    raise policy.stop_alone(pending, confirmed) from None
                if confirmed:
                    policy.handle(pending, confirmed, unexplained if isinstance(error, StepStopped) else error)
                    if rng_state:
                        rng_state.restore()
                    recount()
                    inputs, unexplained = pending.inputs, None
                elif confirmed is not None and alone and not unexplained and self._is_worth_a_look(error):
                    inputs, unexplained = given, error
                else:
                    raise
                closely = True

        if confirmed := confirmation.confirmed:
            if not self._was_caught(confirmed, pending, repeatable):
                policy.report_afterwards(pending, confirmed)
        elif unexplained:
            raise unexplained
        if closely and not any(fault.certain for fault in confirmation.confirmed):
            limits.learn(confirmation.tracer.bounds, batch.fields)
            if not confirmed:
                limits.record_harmless(batch)
            if learns:
                if names := limits.unknown_ranges(batch.fields):
                    self._run.cannot_check(f"the range of {listing(names)} (no table or loss was seen to take it)")
                self._traced_fields.update(batch.fields)
        if batch.training and self._accumulation and self._accumulation.may_start_again:
            pending.inputs = given
        return result

    def _may_trace(self) -> bool:
        if len(self._traced_fields) >= _MOST_FIELDS_TRACED or (self._traced_fields and self._route.has_compiled):
            self._run.cannot_check("the range of late fields (there are too many, or a part of the step is compiled)")
            return False
        return self._route.can_trace

    def _watch(
        self, confirmation: Confirmation, model: nn.Module, inputs: Any, closely: bool
    ) -> AbstractContextManager[Any]:
        if not closely:
            return confirmation.watching_tables(self._route.tables)
        door = outermost(model, self._trainer.model)[0]
        return confirmation.watching(door, inputs, self._route.tables, trace=not self._run.backend.lazy)

    def _behind(
        self, error: Exception, confirmed: list[Fault], pending: PendingBatch, repeatable: bool
    ) -> list[Fault] | None:
        """The faults that have ended a step, as far as it can be run again without them. None if the error stands."""
        if isinstance(error, GuardError):
            return confirmed if isinstance(error, StepStopped) else None
        if confirmed:  # the operation was let run, and has failed
            self._policy.report_afterwards(pending, confirmed, error)
            pending.batch.fields = {}
            return None
        if repeatable and self._policy.action == "skipped" and not _ABOUT_AN_INDEX.search(str(error)):
            return self._run.limits.faults_behind(error, pending.batch)
        return []

    def _is_worth_a_look(self, error: Exception) -> bool:
        """The run is ending with an index that nothing suspected. A second try, watched closely, can name it."""
        return self._policy.action != "warned" and bool(_ABOUT_AN_INDEX.search(str(error)))

    def _respond(self, pending: PendingBatch, repeatable: bool, fault: Fault) -> str:
        session, action = self._session, self._policy.action
        if action == "warned":
            return "pass"
        if self._stops(fault, pending, repeatable):
            return "stop"
        if pending.batch.training:
            self._policy.discard(pending)
            session.batch_is_filler = True
            if action == "raised":
                session.step.discarded = True
                self._policy.report_afterwards(pending, [fault])  # the other ranks hear of it in this very step
        return "replace"

    def _stops(self, fault: Fault, pending: PendingBatch, repeatable: bool) -> bool:
        if self._policy.action == "raised":
            return self._session.ranks.size == 1
        return repeatable and pending.batch.training and not fault.made

    def _was_caught(self, confirmed: list[Fault], pending: PendingBatch, repeatable: bool) -> bool:
        """Whether the user's code caught the error and went on, as it would have done with the operation's own."""
        certain = [each for each in confirmed if each.certain]
        if certain and self._policy.action == "raised" and pending.batch.training:
            return True  # or, on several ranks, it was reported at once
        return self._policy.action != "warned" and any(self._stops(each, pending, repeatable) for each in certain)
