"""The guards with the Trainer at hand, so that they can repair what a callback can only see."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from hf_guard.config import GuardConfig
from hf_guard.findings import Finding
from hf_guard.trainer.callbacks import GuardCallback
from hf_guard.trainer.internals import IN_EVERY_STEP, PRIVATE_METHODS, PUBLIC_METHODS

# Inside `find_executable_batch_size`, so that `auto_find_batch_size` sees the explained error and can try again.
_LOOPS = ("train", "_inner_training_loop", "evaluation_loop")


class GuardMixin:
    """Guards any Trainer subclass: `class GuardedSFT(GuardMixin, SFTTrainer): ...`."""

    guard: GuardCallback | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(GuardMixin)]:
            raise TypeError(f"GuardMixin must come before the Trainer class: class {cls.__name__}(GuardMixin, ...).")
        if "__init__" not in vars(cls) and cls.__init__ is GuardMixin.__init__:
            cls.__init__ = _with_trainers_signature(super().__init__)  # type: ignore[method-assign]

    def __init__(self: Any, *args: Any, guard: GuardConfig | None = None, **kwargs: Any) -> None:
        own = GuardCallback(guard)
        super().__init__(*args, **kwargs)
        handler = self.callback_handler
        given = handler.pop_callback(GuardCallback)
        if given is not None and guard is not None:
            given.config = guard
        self.guard = given or own
        self.add_callback(self.guard)
        self.guard.on_init_end(
            self.args,
            self.state,
            self.control,
            guarded_trainer=self,
            model=self.model,
            processing_class=handler.processing_class,
            optimizer=handler.optimizer,
            lr_scheduler=handler.lr_scheduler,
        )

    @property
    def findings(self) -> list[Finding]:
        """All findings so far, from every rank."""
        return self.guard.findings if self.guard else []

    def close(self) -> None:
        """Stop guarding, and take the hooks off the model."""
        if self.guard:
            self.guard.close()


def _with_trainers_signature(trainers_init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        GuardMixin.__init__(self, *args, **kwargs)

    signature = inspect.signature(trainers_init)
    guard = inspect.Parameter("guard", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=GuardConfig | None)
    parameters = sorted([*signature.parameters.values(), guard], key=lambda parameter: parameter.kind)
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    return __init__


def _override(name: str) -> Callable[..., Any]:
    wrapper_name = f"around_{name.lstrip('_')}"
    is_loop, in_every_step = name in _LOOPS, name in IN_EVERY_STEP

    @wraps(getattr(Trainer, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = getattr(super(GuardMixin, self), name)
        run = self.guard and self.guard._run
        if not run:
            return proceed(*args, **kwargs)
        guarded = (run.parts.awake if in_every_step else run.parts).around(wrapper_name, proceed)
        if not is_loop:
            return guarded(*args, **kwargs)
        try:
            return guarded(*args, **kwargs)
        except BaseException as error:
            explained = run.explain(error)
            run.leave_loop()
            if explained is None:
                raise
            try:
                raise explained from error
            finally:
                del explained  # or this frame and the error hold each other, and the memory that ran out with them

    return method


for _name in (*PUBLIC_METHODS, *PRIVATE_METHODS):
    if hasattr(Trainer, _name):
        setattr(GuardMixin, _name, _override(_name))


class GuardedTrainer(GuardMixin, Trainer):
    """`Trainer` with all four guards. `guard=GuardConfig(...)` sets the options."""


class GuardedSeq2SeqTrainer(GuardMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with all four guards. `guard=GuardConfig(...)` sets the options."""
