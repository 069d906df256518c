"""An Arrow column as one flat NumPy view, with the place where each row starts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa


@dataclass
class Column:
    values: np.ndarray
    starts: np.ndarray
    """Into `values`, with one more entry for the end."""
    lengths: np.ndarray | None
    """Of the outermost list; None for scalars."""
    inner_shape: tuple[int, ...]
    flawed: list[np.ndarray] = field(default_factory=list)
    """Rows that hold a null, or inner lists of another length than the rest."""

    @property
    def form(self) -> tuple[bool, bool, int]:
        return self.values.dtype.kind == "f", self.lengths is None, len(self.inner_shape)

    def rows_holding(self, marked: np.ndarray) -> np.ndarray:
        return _owners(self.starts, marked)


def flatten(array: Any) -> Column | None:
    """None for what is not numbers, or lists of them."""
    starts, lengths, inner_shape, flawed = np.arange(len(array) + 1), None, [], []
    while True:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if array.null_count:
            flawed.append(_owners(starts, array.is_null().to_numpy(zero_copy_only=False)))
        if pa.types.is_fixed_size_list(array.type):
            offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            offsets = array.offsets.to_numpy()
        else:
            break
        sizes = offsets[1:] - offsets[:-1]
        if lengths is None:
            lengths, starts = sizes, offsets - offsets[0]
        else:
            inner_shape.append(int(np.median(sizes)) if len(sizes) else 0)
            flawed.append(_owners(starts, sizes != inner_shape[-1]))
            starts = (offsets - offsets[0])[starts]
        array = array.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return None
    values = (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False)
    return Column(values, starts, lengths, tuple(inner_shape), flawed)


def _owners(starts: np.ndarray, marked: np.ndarray) -> np.ndarray:
    filled = np.flatnonzero(starts[1:] > starts[:-1])
    return filled[np.logical_or.reduceat(marked, starts[filled])] if len(filled) else filled
