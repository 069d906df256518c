"""Running statistics change in `forward`, so a skipped step must put them back."""

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from hf_guard.common.finite import by_kind, readable
from hf_guard.common.wrappers import buffer_of

# Any saved buffer may be a moving average. Large ones are constant tables or quantization scales, too dear to copy.
_MOST_OTHER_VALUES = 1 << 18


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self.places: list[tuple[nn.Module, str]] = []
        self._saved: list[tuple[nn.Module, str, Tensor]] = []
        self._copies: list[tuple[list[Tensor], Tensor]] = []
        room = _MOST_OTHER_VALUES
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if type(buffer) is not Tensor or buffer.is_meta or name in module._non_persistent_buffers_set:
                    continue
                if getattr(module, "track_running_stats", False):
                    self.places.append((module, name))
                elif readable(buffer) and not buffer.is_sparse and buffer.numel() <= room:
                    self.places.append((module, name))
                    room -= buffer.numel()

    @torch.no_grad()
    def save(self) -> None:
        self._saved = [
            (module, name, buffer) for module, name in self.places if (buffer := buffer_of(module, name)) is not None
        ]
        groups = by_kind(buffer for *_, buffer in self._saved)
        self._copies = [(group, _flatten_dense_tensors(group).clone()) for group in groups]

    @torch.no_grad()
    def restore(self, flag: Tensor | None = None) -> None:
        """Go back to what was saved; with a flag, only if it is set, which is decided on the device."""
        for module, name, buffer in self._saved:
            current = buffer_of(module, name)
            if current is not buffer and current is not None and current.shape == buffer.shape:
                # `forward` assigned a new tensor: move its values into the saved one, which is restored below.
                module._buffers[name] = buffer.copy_(current)
        for group, copy in self._copies:
            if sum(buffer.numel() for buffer in group) != copy.numel():
                continue
            if flag is not None:
                copy = torch.where(flag.to(copy.device), copy, _flatten_dense_tensors(group))
            torch._foreach_copy_(group, _unflatten_dense_tensors(copy, group))
        self._saved, self._copies = [], []
