"""Tensors in containers, and the words for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORE_INDEX = -100


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, Mapping) else []


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
