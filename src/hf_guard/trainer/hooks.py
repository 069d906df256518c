"""Forward hooks that no copy or pickle of the model inherits."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Hooks:
    """`before(module, args, kwargs)` and `after(module, args, kwargs, output)` around each call of a module.

    Both are bound methods, held weakly so that a model does not keep its Trainer alive. `after` is also called, with
    no output, when `forward` raises.
    """

    def __init__(
        self, module: nn.Module, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
    ) -> None:
        self._tables = [getattr(module, name) for name in _TABLES]
        self._handles = []
        if before:
            self._handles.append(module.register_forward_pre_hook(_detached(before), with_kwargs=True))
        if after:
            self._handles.append(module.register_forward_hook(_detached(after), with_kwargs=True, always_call=True))
        for table in self._tables:
            # Replacing the table would break the handles of hooks that the user registered earlier.
            hidden = vars(table).setdefault("hidden", set())
            hidden.update(handle.id for handle in self._handles)
            table.__reduce_ex__ = partial(_without_hidden, table)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for table in self._tables:
            if not any(key in table for key in vars(table).get("hidden", ())):
                vars(table).clear()


def _detached(method: Any) -> Callable[..., Any]:
    reference, function = ref(method.__self__), method.__func__

    @torch.compiler.disable
    def hook(*args: Any) -> Any:
        owner = reference()
        return None if owner is None else function(owner, *args)

    return hook


def _without_hidden(table: Any, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in table.items() if item[0] not in table.hidden])
