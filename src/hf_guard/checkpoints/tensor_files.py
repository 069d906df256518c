"""The one reader of safetensors files. Listing a file reads only its header, and does not import torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from hf_guard.common.signals import tolerating

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, *part: slice) -> Tensor:
        """The tensor, or the part of it that one slice for each leading axis selects."""
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_slice(self.key)[part] if part else file.get_tensor(self.key)
        return tensor


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    """Raises `ValueError` if the file is cut short or its header is damaged, and `OSError` if it cannot be read."""
    try:
        with safe_open(path, "numpy") as file:
            keys = file.keys()
            return {key: StoredTensor(path, key, tuple(file.get_slice(key).get_shape())) for key in keys}
    except SafetensorError as error:
        raise ValueError(str(error)) from error


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of several files by their keys. It is empty if one of the files cannot be read."""
    with tolerating(OSError, ValueError):
        return {key: tensor for path in paths for key, tensor in tensors_in(path).items()}
    return {}
