"""Wraps a method of one object for a while, where Trainer offers nothing to override."""

from collections.abc import Callable
from functools import partial
from typing import Any


class StandIn:
    """Until `remove()`, `owner.name(...)` calls `wrapper(the_method, ...)`."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._attributes, self._name = vars(owner), name
        self._before = self._attributes.get(name)
        self._own = self._attributes[name] = partial(wrapper, getattr(owner, name))

    def remove(self) -> None:
        if self._attributes.get(self._name) is self._own:
            del self._attributes[self._name]
            if self._before is not None:
                self._attributes[self._name] = self._before
