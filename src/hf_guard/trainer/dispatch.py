"""Calls the parts, and keeps their own errors away from the user's run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from hf_guard.config import strict
from hf_guard.findings import Finding, GuardError
from hf_guard.trainer.part import Part

AnyPart = TypeVar("AnyPart", bound=Part)


class Audience:
    """Some parts, in order, and the ways to call them."""

    def __init__(self, on_error: Callable[[Part, Exception], None]) -> None:
        self.members: list[Part] = []
        self._on_error = on_error
        self._listeners: dict[str, list[tuple[Part, Callable[..., Any]]]] = {}

    def replace(self, parts: Iterable[Part]) -> None:
        self.members, self._listeners = list(parts), {}

    def emit(self, event: str, *args: Any) -> Any:
        """Call every part that listens, until one gives an answer."""
        listeners = self._listeners.get(event)
        for part, method in self._find_listeners(event) if listeners is None else listeners:
            try:
                if (answer := method(*args)) is not None:
                    return answer
            except GuardError:
                raise
            except Exception as error:
                self._on_error(part, error)
        return None

    def around(self, name: str, proceed: Callable[..., Any]) -> Callable[..., Any]:
        """`proceed` inside each part's wrapper of that name, the first part outermost."""
        listeners = self._listeners.get(name)
        for part, method in reversed(self._find_listeners(name) if listeners is None else listeners):
            proceed = partial(self._wrapped, part, method, proceed)
        return proceed

    def _find_listeners(self, name: str) -> list[tuple[Part, Callable[..., Any]]]:
        known = self._listeners  # XLA's loader calls from a thread of its own, while the members may change
        known[name] = [(part, getattr(part, name)) for part in self.members if hasattr(part, name)]
        return known[name]

    def _wrapped(
        self, part: Part, method: Callable[..., Any], proceed: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        results: list[Any] = []
        errors: list[Exception] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                results.append(proceed(*args, **kwargs))
            except Exception as error:
                errors.append(error)
                raise
            return results[-1]

        try:
            return method(watched, *args, **kwargs)
        except Exception as error:
            if isinstance(error, GuardError) or error in errors:
                raise
            self._on_error(part, error)
            if errors:
                raise errors[-1] from None
        finally:
            errors.clear()  # an error's traceback holds this frame, and with it the batch's activations
        return results[-1] if results else proceed(*args, **kwargs)


class Dispatcher(Audience):
    """All the parts of a run that have not failed."""

    def __init__(self, report: Callable[[Finding], None]) -> None:
        super().__init__(self._switch_off)
        self.awake = Audience(self._switch_off)
        """Those that have work in a training step. Even an idle call would show in the time of a short one."""
        self._report = report
        self._found: dict[type, Part | None] = {}

    def replace(self, parts: Iterable[Part]) -> None:
        super().replace(parts)
        self.awake.replace(part for part in self.members if part in self.awake.members)
        self._found = {}

    def rest(self, part: Part) -> None:
        self.awake.replace(other for other in self.awake.members if other is not part)

    def wake(self, *parts: Part) -> None:
        self.awake.replace(part for part in self.members if part in parts or part in self.awake.members)

    def find(self, kind: type[AnyPart]) -> AnyPart | None:
        """The part of this class, unless it is switched off."""
        if kind not in self._found:
            self._found[kind] = next((part for part in self.members if isinstance(part, kind)), None)
        return self._found[kind]  # type: ignore[return-value]

    @contextmanager
    def shield(self, part: Part) -> Iterator[None]:
        """For code of a part that something else calls, such as a torch hook."""
        try:
            yield
        except GuardError:
            raise
        except Exception as error:
            self._switch_off(part, error)

    def _switch_off(self, part: Part, error: Exception) -> None:
        if strict():
            raise error
        if part not in self.members:
            return
        self.replace(other for other in self.members if other is not part)
        if close := getattr(part, "close", None):
            with suppress(Exception):
                close()
        self.emit("on_part_failed")
        family = part.codes[0].partition(".")[0] if part.codes else part.family
        self._report(
            Finding(
                f"{family}.check-failed",
                "warned",
                f"{type(part).__name__} failed with {error!r}, and is switched off for the rest of this run.",
                fix="This is a bug in hf_guard. Please report it with the traceback, which HF_GUARD=strict shows.",
            )
        )
