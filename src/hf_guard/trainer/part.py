"""The unit that a guard is built from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

if TYPE_CHECKING:
    from hf_guard.trainer.run import Run


@dataclass
class Forward:
    """One call of the outermost model. A part may replace `args`, `kwargs` or `output`."""

    module: nn.Module
    """The model, or under DataParallel a replica of it, called in a thread of its own."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None


class Part:
    """One check. An error of its own switches it off and leaves the run, and the other parts, going.

    A part defines only the methods that it needs, and reads everything else from `self.run`:

    - `on_step_end(self)` and every other `TrainerCallback` event. `on_log` also takes the logs, and `on_evaluate` and
      `on_predict` take the metrics.
    - `before_forward(self, call)` and `after_forward(self, call)`, with a `Forward`, in training steps and evaluation.
    - `explain(self, error) -> GuardError | None`, for an error in `forward` or, under `GuardMixin`, anywhere in a loop.
    - `around_<name>(self, proceed, *args, **kwargs)`, under `GuardMixin` only, for each method that `internals` lists,
      without its leading underscore. `proceed` is Trainer's method.
    - `on_part_failed(self)`, when another part has been switched off.
    - `close(self)`, to undo what it left on the model, the optimizer or a loader.
    """

    codes: ClassVar[tuple[str, ...]] = ()
    """What it reports. With all of these ignored, the part is never made."""
    family: ClassVar[str] = "step"
    """The guard that a part without codes belongs to."""

    def __init__(self, run: "Run") -> None:
        self.run = run

    def rest(self) -> None:
        """Get none of the calls that come with each training step, until `wake` or the next `train()`."""
        self.run.parts.rest(self)

    def wake(self) -> None:
        self.run.parts.wake(self)
