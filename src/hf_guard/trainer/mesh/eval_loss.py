"""An evaluation loss that does not depend on the number of ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hf_guard.trainer.mesh.shares import Share, first_rows
from hf_guard.trainer.patches import replaced

_AVERAGING = "average_tokens_across_devices"


def _collectives_so_far() -> int | None:
    count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", None) if dist.is_available() else None
    try:
        return count() if count else None
    except RuntimeError:  # a back end that does not count
        return None


class EvalLoss:
    """Runs the prediction steps of one evaluation on several ranks.

    Trainer multiplies the loss by the number of ranks, trusting the model to have divided by all ranks' tokens. Here
    the count is divided instead, which is the same for a model that uses it, and right for one that does not. And the
    rows that only fill the last batch are kept out of its loss.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._pools_count = False
        self._own_collectives = 0
        self._steps_talk: bool | None = None

    def step(self, predict: Callable[[Any], Any], inputs: Any, rows: int, share: Share | None) -> tuple[Any, bool]:
        """The outputs, and whether they are of the real rows alone."""
        trainer = self._trainer
        has_loss = trainer.can_return_loss or any(name in inputs for name in trainer.label_names)
        alone = bool(share and share.short and has_loss and self._may_differ_in_size())
        cut = first_rows(inputs, rows, share.real) if share and alone and 0 < share.real < rows == share.dealt else None

        self._pools_count = getattr(trainer.args, _AVERAGING) and not alone
        self._own_collectives, before = 0, _collectives_so_far()
        try:
            with replaced(trainer.args, _AVERAGING, False):
                outputs = predict(inputs if cut is None else cut)
        finally:
            self._pools_count = False
        if before is not None:
            self._steps_talk = self._steps_talk or _collectives_so_far() != before + self._own_collectives
        return outputs, cut is not None

    def count_items(self, count: Callable[[], Any]) -> Any:
        if not self._pools_count:
            return count()
        before = _collectives_so_far() or 0
        with replaced(self._trainer.args, _AVERAGING, True):
            total = count()
        self._own_collectives += (_collectives_so_far() or 0) - before
        return None if total is None else total / self._trainer.args.world_size

    def _may_differ_in_size(self) -> bool:
        """A step that gathers for itself, as a contrastive loss does, needs the same number of rows on every rank."""
        if self._steps_talk is not None:
            return not self._steps_talk
        homes = {
            kind.__module__.partition(".")[0]
            for kind in type(self._trainer).__mro__
            if {"compute_loss", "prediction_step"} & vars(kind).keys()
        }
        return homes <= {"transformers", "hf_guard"} and self._trainer.compute_loss_func is None
