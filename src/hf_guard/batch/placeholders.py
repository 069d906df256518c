"""Placeholder tokens for images, video or audio that do not match the features given with them."""

import re
from fractions import Fraction

import torch
from torch import Tensor

from hf_guard.batch.conventions import Conventions
from hf_guard.batch.fault import Fault
from hf_guard.batch.fields import Batch, separable

_MEDIA = re.compile(r"(image|video|audio)_token_(id|index)")
_COMPLAINT = re.compile(r"(token|placeholder|patch).*(feature|match|image)|(feature|image).*token|masked_scatter", re.I)
_MOST_RATIOS = 6


class Placeholders:
    """The ratio of placeholders to features is constant in most models, so only a new ratio needs a rehearsal."""

    def __init__(self, conventions: Conventions) -> None:
        self.ids = sorted({id for name, id in conventions.special_ids.items() if _MEDIA.fullmatch(name)})
        self._ratios: set[Fraction] = set()

    @property
    def irregular(self) -> bool:
        return len(self._ratios) >= _MOST_RATIOS

    def is_familiar(self, batch: Batch) -> bool:
        ratio = self._ratio(batch)
        return ratio is None or ratio in self._ratios

    def accept(self, batch: Batch) -> None:
        if (ratio := self._ratio(batch)) is not None:
            self._ratios.add(ratio)

    def fault(self, batch: Batch, error: Exception) -> Fault | None:
        if not (self.ids and _features(batch) and "input_ids" in batch and _COMPLAINT.search(str(error))):
            return None
        counts = self._counts(batch)
        # With the same features for each row, the rows to blame are those with an unusual count.
        usual = counts.max() if len(counts.unique()) == len(counts) else counts.mode().values
        rows = tuple((counts != usual).nonzero().flatten().tolist()) if separable(batch) else ()
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in _features(batch).items())
        return Fault(
            "batch.placeholders",
            "input_ids",
            f"input_ids holds {int(counts.sum())} placeholder tokens (by row: {counts.tolist()[:16]}), which do not "
            f"match {shapes}. The model says: {str(error).splitlines()[0][:200]}",
            "Prepare text and media in one call of the model's processor, and do not truncate into the placeholders.",
            rows=rows,
        )

    def _counts(self, batch: Batch) -> Tensor:
        ids = batch["input_ids"]
        return torch.isin(ids, torch.tensor(self.ids)).reshape(len(ids), -1).sum(1)

    def _ratio(self, batch: Batch) -> Fraction | None:
        if not self.ids or self.irregular or not isinstance(batch.get("input_ids"), Tensor):
            return None
        size = sum(tensor.numel() for tensor in _features(batch).values())
        return Fraction(int(self._counts(batch).sum()), size) if size else None


def _features(batch: Batch) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in batch.items()
        if isinstance(value, Tensor) and value.is_floating_point() and ("pixel" in name or "input" in name)
    }
