"""Tensors in containers, and the words for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORE_INDEX = -100
_PLAIN = {type(None), bool, int, float, str}


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if type(item) in _PLAIN:
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, Mapping)):
            found += tensors_in(list(item.values()) if isinstance(item, Mapping) else item)
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
