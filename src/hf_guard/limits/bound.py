"""The values that one field may hold, and the cheapest test of them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

_MOST_SPARED = 8
_MOST_WIDENINGS = 8

ROUNDING = 1e-3
"""Mixing or smoothing targets can carry one this far past 0 or 1."""
GARBAGE = 2**32
"""No id, position or mask value is this large. A pointer read as an integer is."""


@dataclass(frozen=True)
class Lane:
    """One slot of an axis, such as a box's `x1`; with `minus`, its difference from another, such as a box's width."""

    axis: int
    size: int
    slot: int
    minus: int | None = None

    def of(self, values: Any) -> Any:
        before = (slice(None),) * self.axis
        picked = values[(*before, slice(self.slot, self.slot + 1))]
        return picked if self.minus is None else picked - values[(*before, slice(self.minus, self.minus + 1))]

    def fits(self, values: Any) -> bool:
        return values.ndim > self.axis and values.shape[self.axis] == self.size


@dataclass
class Bound:
    """`low <= value <= high`, or the value is one of `spared`."""

    field: str
    low: int
    high: int
    kind: Literal["table", "classes", "probability", "plausible"]
    source: str = ""
    """The table or head that sets the limit."""
    size: int = 0
    """Its rows or classes. That differs from the range where the model adds an offset."""
    lane: Lane | None = None
    ignore: int | None = None
    """The label that the loss passes over."""
    spared: frozenset[float] = frozenset()
    direct: bool = False
    """Every value was seen to reach a limit that the weights fix, with no mask or replacement on the way."""
    presumed: bool = False
    """Taken from the field's name, and not seen in a forward pass."""
    shifted: bool = False
    """The loss drops the first label, as a causal model's does."""
    confirmed: bool = False
    refused: set[float] = dataclasses.field(default_factory=set)
    widenings: int = 0

    def __post_init__(self) -> None:
        if self.ignore is not None and not self.low <= self.ignore <= self.high:
            self.spared |= {self.ignore}

    def holds(self, values: np.ndarray) -> bool:
        if self.lane:
            if not self.lane.fits(values):
                return True
            values = self.lane.of(values)
        if self.low <= values.item(values.argmin()) and values.item(values.argmax()) <= self.high:
            return True
        outside = (values < self.low) | (values > self.high)
        for value in self.spared:
            outside &= values != value
        return not outside.any()

    def values(self, tensor: Tensor) -> Tensor:
        """What the bound applies to, in the field's shape. Elements that it does not concern read as `low`."""
        tensor = tensor.detach() if tensor.is_floating_point() else tensor.long()
        if not self.lane:
            return tensor
        values = torch.full_like(tensor, self.low)
        if self.lane.fits(tensor):
            values.narrow(self.lane.axis, self.lane.slot, 1).copy_(self.lane.of(tensor))
        return values

    def outside(self, tensor: Tensor) -> Tensor:
        values = self.values(tensor)
        slack = ROUNDING if values.is_floating_point() else 0
        marked = (values < self.low - slack) | (values > self.high + slack)
        for value in self.spared:
            marked &= values != value
        return marked

    def offenders(self, tensor: Tensor) -> set[float]:
        return set(self.values(tensor)[self.outside(tensor)].unique().tolist())

    def harmless(self, tensor: Tensor) -> Tensor:
        """The field with each offending value replaced, by tensor operations alone."""
        filler: Any = self.low if self.ignore is None else self.ignore
        if self.kind == "plausible":
            filler = 0
        elif self.lane and self.lane.minus is not None and self.lane.fits(tensor):
            filler = tensor.narrow(self.lane.axis, self.lane.minus, 1)
        return torch.where(self.outside(tensor), filler, tensor)

    def admit(self, values: set[float]) -> None:
        """The model took these, as Gemma 3 takes an image token that lies past its table."""
        if not values:
            return
        self.direct = False
        if len(self.spared | values) <= _MOST_SPARED:
            self.spared |= values
            return
        self.widenings += 1
        if self.widenings > _MOST_WIDENINGS:
            values = values | {-(2**62) if value < self.low else 2**62 for value in values}
        self.low, self.high = int(min(self.low, *values)), int(max(self.high, *values))
