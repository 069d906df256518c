"""Follows each element of a batch through the operations that only move it about.

Every followed tensor has a twin that holds, in place of each value, a number for the batch element that it came from
(0 for none). Twins are kept per storage, so views need no work and a write through a view shows in its base.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_guard.limits.bound import Lane
from hf_guard.limits.fields import is_integer

_SAME_PLACE = {"to", "long", "int", "float", "double", "type", "type_as", "cpu", "cuda", "clone", "contiguous"}
_OFFSETS = {"add", "radd", "iadd", "sub", "isub"}
_REARRANGING = {"reshape", "flatten", "repeat", "repeat_interleave", "tile", "roll", "flip"}
_JOINING = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
_SELECTING = {"getitem", "index_select", "gather", "masked_select"}
_REPLACING = {"masked_fill", "where", "setitem", "clamp", "mul", "imul"}


@dataclass(frozen=True)
class FollowedField:
    field: str
    values: Tensor
    first: int
    lane: Lane | None = None


class Origins:
    def __init__(self) -> None:
        self.masked: set[str] = set()
        """Fields of which the model may drop or replace some values, depending on what they are."""
        self._sources: list[FollowedField] = []
        self._twins: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}

    def follow(self, field: str, tensor: Tensor, lane: Lane | None = None) -> None:
        first = 1 + sum(source.values.numel() for source in self._sources)
        dtype = torch.long if is_integer(tensor) else tensor.dtype  # torch has no arithmetic for uint16
        self._sources.append(FollowedField(field, tensor.detach().to("cpu", dtype, copy=True), first, lane))
        self._write(tensor, torch.arange(first, first + tensor.numel()).view(tensor.shape))

    def follows(self, value: Any) -> bool:
        if not self._twins or type(value) is not Tensor or value.layout is not torch.strided:
            return False
        try:
            return _key(value) in self._twins
        except (RuntimeError, NotImplementedError):  # it has no storage, as under vmap
            return False

    def sources(self, tensor: Tensor) -> Iterator[tuple[FollowedField, Tensor, Tensor]]:
        """For each field in the tensor: which of the tensor's elements are its, and their flat places in the field."""
        twin = self._twin(tensor)
        for source in self._sources:
            its = (twin >= source.first) & (twin < source.first + source.values.numel())
            if its.any():
                yield source, its, twin[its] - source.first

    def carry(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Give the result of an operation on followed tensors its twin."""
        name, subject = func.__name__.strip("_"), args[0] if args else None
        target = subject if name == "setitem" else result
        if not isinstance(target, Tensor) or target.layout is not torch.strided or not target.numel():
            return
        if self.follows(target) and not (target is subject and writes_in_place(func)):
            return  # a view
        followed = [value for value in args if self.follows(value)]
        twin = None
        if name in _SAME_PLACE or name == "copy":
            twin = self._twin(args[name == "copy"])
        elif target.is_floating_point() and (name in _OFFSETS or "mul" in name):
            pass  # arithmetic, not indexing
        elif name in _OFFSETS and len(followed) == 2 and "sub" in name and target is not subject:
            self._follow_difference(followed[0], followed[1], target)
            return
        elif name in _OFFSETS and len(followed) == 1 and ("add" in name or followed[0] is subject):
            twin = self._twin(followed[0])
        elif name in _JOINING:
            twin = func([self._twin(part) for part in args[0]], *args[1:], **kwargs)
        elif name == "pad":
            twin = func(self._twin(subject), args[1] if len(args) > 1 else kwargs["pad"])
        elif name in _REARRANGING or name in _SELECTING:
            twin = func(self._twin(subject), *_on_cpu(args[1:]), **{k: _on_cpu(v) for k, v in kwargs.items()})
        elif name in _REPLACING and not kwargs.keys() - {"value", "min"}:
            twin = self._replaced(name, func, args, followed, target)
        if name in _SELECTING or (name in _REPLACING and not _plain_slices(name, args)):
            data: Any = [subject] if name in _SELECTING else followed
            self.masked.update(source.field for each in data for source, _, _ in self.sources(each))
        if twin is not None and twin.any():
            self._write(target, twin)
        elif self.follows(target):
            self._write(target, torch.tensor(0))

    def _replaced(
        self, name: str, func: Any, args: tuple[Any, ...], followed: list[Tensor], result: Tensor
    ) -> Tensor | None:
        if name == "setitem":
            twin = self._twin(args[0]).clone()
            twin[_on_cpu(args[1])] = self._twin(args[2])
            return twin
        if name == "masked_fill":
            return self._twin(args[0]).masked_fill(args[1].cpu(), 0)
        if name == "where" and len(args) == 3:
            chosen, other = args[1:] if func is torch.where else args[::2]
            return torch.where(args[func is not torch.where].cpu(), self._twin(chosen), self._twin(other))
        if name == "clamp" and len(args) == 1:  # from below only, as for padding
            return self._twin(args[0]) * (args[0] == result).cpu()
        if "mul" in name:  # by a mask
            factor = torch.as_tensor(args[args[0] is followed[0]]).cpu()
            return self._twin(followed[0]) * (factor == 1) if ((factor == 0) | (factor == 1)).all() else None
        return None

    def _follow_difference(self, minuend: Tensor, subtrahend: Tensor, result: Tensor) -> None:
        ends = [
            (source.field, lane_of(source, places))
            for operand in (minuend, subtrahend)
            for source, _, places in self.sources(operand)
        ]
        if len(ends) == 2 and ends[0][0] == ends[1][0] and (upper := ends[0][1]) and (lower := ends[1][1]):
            self.follow(ends[0][0], result, Lane(upper.axis, upper.size, upper.slot, lower.slot))

    def _twin(self, value: Any) -> Tensor:
        if not self.follows(value):
            return torch.zeros(getattr(value, "shape", ()), dtype=torch.long)
        return self._twins[_key(value)][1].as_strided(value.shape, value.stride(), value.storage_offset())

    def _write(self, tensor: Tensor, twin: Tensor) -> None:
        if not self.follows(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            # Holding the tensor keeps its address from being used again.
            self._twins[_key(tensor)] = tensor, torch.zeros(size, dtype=torch.long)
        self._twin(tensor).copy_(twin.clone())


def lane_of(source: FollowedField, places: Tensor) -> Lane | None:
    """The one slot of an axis in which all these places lie, if there is one."""
    shape = source.values.shape
    for axis in range(len(shape) - 1, 0, -1):
        slots = slots_of(source, places, axis)
        if shape[axis] > 1 and (slots == slots[0]).all():
            return Lane(axis, shape[axis], int(slots[0]))
    return None


def slots_of(source: FollowedField, places: Tensor, axis: int) -> Tensor:
    return places // source.values.shape[axis + 1 :].numel() % source.values.shape[axis]


def writes_in_place(func: Callable[..., Any]) -> bool:
    name = func.__name__
    if name.startswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")
    return name.endswith("_")


def _plain_slices(name: str, args: tuple[Any, ...]) -> bool:
    return name == "setitem" and not any(isinstance(part, Tensor) for part in _parts(args[1]))


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _key(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _on_cpu(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value
