"""Tensors that have a shape and take no memory, and arithmetic on them that works out shapes alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_guard.common.signals import tolerating
from hf_guard.common.tensors import tensors_in
from hf_guard.limits.origins import writes_in_place

FILLER = 0.01
"""Every weight of a weightless copy. Zero would turn normalisations into NaN."""

_MOST_COMPUTED = 2**26
_addresses: set[int] = set()


class CannotDryRun(Exception):
    """The weightless copy met something that says nothing about the batch."""


@cache
def _one_value(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        value = torch.full((), FILLER if dtype.is_floating_point else dtype is torch.bool, dtype=dtype, device="cpu")
    _addresses.add(value.data_ptr())
    return value


def shape_only(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _one_value(dtype).expand(shape)


def is_shape_only(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.data_ptr() in _addresses


class ShapeArithmetic:
    """Runs a torch function for real, unless a shape-only tensor goes in: then its results are shape-only too."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, *kwargs.values()))
        if not any(map(is_shape_only, tensors)):
            return func(*args, **kwargs)
        name = func.__name__
        if name in ("data_ptr", "untyped_storage", "storage", "numpy", "__array__") and args[0].numel() > 2**16:
            raise CannotDryRun("it hands memory to a kernel of its own")
        if name.startswith("new_") or name.endswith("_like"):
            made = func(_convert(args[0], _to_meta), *args[1:], **{**kwargs, "device": "meta"}) if args else None
            if made is not None and (not made.is_floating_point() or made.numel() <= 2**16):
                return func(*args, **kwargs)  # masks and indices are often built from an activation
        if writes_in_place(func) or kwargs.get("inplace") or kwargs.get("out") is not None:
            return None if name == "__setitem__" else kwargs.get("out", args[0])
        key = (func, _convert(args, _describe), tuple((k, _convert(v, _describe)) for k, v in kwargs.items()))
        if (known := self._results.get(key)) is not None:
            return _convert(known, _from_meta)
        shapes = None
        with tolerating(Exception):  # the result depends on values, or the call is wrong; the real function tells which
            meta_kwargs = {k: "meta" if k == "device" else _convert(v, _to_meta) for k, v in kwargs.items()}
            shapes = func(*_convert(args, _to_meta), **meta_kwargs)
        if tensors_in(shapes):
            self._results[key] = shapes
            return _convert(shapes, _from_meta)
        if shapes is None and name != "__getitem__" and max(map(Tensor.numel, tensors)) > _MOST_COMPUTED:
            raise CannotDryRun(f"{name} needs the values of a large tensor")
        return func(*args, **kwargs)


def _convert(value: Any, change: Any) -> Any:
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_convert(item, change) for item in value]
        return tuple(items) if change is _describe else type(value)(items)
    return change(value)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.item() if _is_size(value) else None
    if isinstance(value, slice):
        return _convert((value.start, value.stop, value.step), _describe)
    return type(value), value if type(value).__hash__ is not None else object()


def _is_size(tensor: Tensor) -> bool:
    return tensor.ndim == 0 and tensor.dtype in (torch.long, torch.int)


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not _is_size(value):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _from_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point() or value.is_complex() or value.numel() > _MOST_COMPUTED:
        return shape_only(value.shape, value.dtype)
    return torch.zeros(value.shape, dtype=value.dtype)
