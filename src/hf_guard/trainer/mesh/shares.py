"""How many rows of an evaluation batch are the dataset's own, and how many only fill the ranks' last batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher


@dataclass(frozen=True)
class Share:
    dealt: int
    """Dataset rows that each rank is dealt for a batch."""
    real: int
    """Those of this rank that are not repeats."""
    short: bool = False
    """Whether this is a last batch that the dataset does not fill."""


def host_loader(loader: Any) -> Any:
    """accelerate's loader, which on XLA is wrapped in one that reads ahead in a thread."""
    return getattr(loader, "dataloader", loader)


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return None


def share_of(loader: Any, batches_seen: int, rows: int, rank: int) -> Share | None:
    """This rank's share of the batch that the loader gave last. None where the loader does not tell."""
    inner = host_loader(loader)
    remainder = getattr(inner, "remainder", -1)
    if isinstance(inner, DataLoaderDispatcher):
        if not rows:
            return None
        dealt = rows
    elif remainder >= 0:
        sampler = inner.batch_sampler if hasattr(inner.batch_sampler, "num_processes") else inner.sampler
        dealt = inner.total_batch_size // getattr(sampler, "num_processes", 1)
        if hasattr(inner.dataset, "num_processes"):  # a stream that each rank reads for itself
            dealt = inner.batch_size // (inner.dataset.num_processes if inner.dataset.split_batches else 1)
            remainder = len(inner.dataset.dataset) % (dealt * inner.dataset.num_processes)
    else:
        return None
    last = inner.end_of_dataloader if inner is loader else batches_seen == length(loader)
    if not last or remainder <= 0:
        return Share(dealt, dealt)
    return Share(dealt, max(0, min(dealt, remainder - rank * dealt)), short=True)


def first_rows(inputs: Any, rows: int, wanted: int) -> Any:
    """The batch cut to its first rows. None unless each of its fields plainly has one entry per row."""
    if not isinstance(inputs, Mapping):
        return None
    cut = {}
    for name, value in inputs.items():
        if value is None or isinstance(value, (bool, int, float, str)) or getattr(value, "ndim", None) == 0:
            cut[name] = value
        elif isinstance(value, torch.Tensor) and len(value) == rows:
            cut[name] = value[:wanted]
        else:
            return None
    return cut
