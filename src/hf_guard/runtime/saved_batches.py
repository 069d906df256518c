"""Keeps an offending batch in the private folder, so that its fault can be replayed."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save

from hf_guard.common.signals import tolerating
from hf_guard.findings.private import new_id
from hf_guard.limits.fields import Batch, tensors_of
from hf_guard.runtime.reporter import Reporter


def save_batch(batch: Batch, rows: Sequence[int], reporter: Reporter, name: str) -> Path | None:
    """Write the batch's tensors to a new file. None if that fails: the finding matters more than its attachment."""
    if reporter.quiet:
        return None
    with tolerating(OSError, ValueError, KeyError, RuntimeError):
        tensors = {
            field: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for field, tensor in tensors_of(batch).items()
        }
        content = save(tensors, metadata={"rows": json.dumps(list(map(int, rows)))})
        return reporter.private.write(f"{new_id()}-{name}.safetensors", content, reporter.folder)
    return None
