"""An Arrow column as one flat NumPy view, with the place where each row starts."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_guard.common.tensors import IGNORE_INDEX

_BLOCK = 1 << 16  # values; they stay in the processor's cache for the further tests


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
    _ignored: int | None = None

    @property
    def form(self) -> tuple[bool, bool, int]:
        return self.values.dtype.kind == "f", self.lengths is None, len(self.inner_shape)

    def all_within(self, high: int, may_be_ignored: bool = False) -> bool:
        """Whether every integer lies in 0..high, or else is the ignored label. It reads the memory once."""
        unsigned = self.values.view(f"u{self.values.itemsize}")  # negative values become the largest
        high = min(high, np.iinfo(self.values.dtype).max)
        if not may_be_ignored or self.values.dtype.kind == "u":
            return bool(unsigned.max() <= high)
        ignored = 0
        for start in range(0, len(unsigned), _BLOCK):
            outside = np.count_nonzero(unsigned[start : start + _BLOCK] > high)
            if outside and outside != np.count_nonzero(self.values[start : start + _BLOCK] == IGNORE_INDEX):
                return False
            ignored += int(outside)
        self._ignored = ignored
        return True

    def ignored(self) -> int:
        return int(np.count_nonzero(self.values == IGNORE_INDEX) if self._ignored is None else self._ignored)

    def rows_holding(self, marked: np.ndarray) -> np.ndarray:
        return _owners(self.starts, marked)


def flatten(array: pa.Array) -> Column | None:
    """None for what is not numbers, or lists of them."""
    starts, lengths, inner_shape, flawed = np.arange(len(array) + 1), None, [], []
    while True:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if array.null_count:
            flawed.append(_owners(starts, array.is_null().to_numpy(zero_copy_only=False)))
        if not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            break
        sizes = _without_nulls(pc.list_value_length(array))
        if lengths is None:
            lengths = sizes
        else:
            inner_shape.append(int(np.median(sizes)) if len(sizes) else 0)
            flawed.append(_owners(starts, sizes != inner_shape[-1]))
        starts, array = np.concatenate([[0], sizes.cumsum()])[starts], array.flatten()
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return None
    return Column(_without_nulls(array), starts, lengths, tuple(inner_shape), flawed)


def _without_nulls(array: pa.Array) -> np.ndarray:
    return (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False)


def _owners(starts: np.ndarray, marked: np.ndarray) -> np.ndarray:
    filled = np.flatnonzero(starts[1:] > starts[:-1])
    return filled[np.logical_or.reduceat(marked, starts[filled])] if len(filled) else filled
