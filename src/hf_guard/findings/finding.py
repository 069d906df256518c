"""A finding, and the error that carries findings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from hf_guard.findings.text import escape

Action = Literal["repaired", "skipped", "warned", "raised"]

_MOST_IN_AN_ERROR = 5


@dataclass(frozen=True)
class Finding:
    """One fault: what it is, where it is, what was done about it, and what to do."""

    code: str
    action: Action
    message: str
    fix: str = ""
    step: int | None = None
    rank: int | None = None
    split: str | None = None
    field: str | None = None
    rows: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(int(row) for row in self.rows))

    def __str__(self) -> str:
        places = [
            f"step {self.step}" if self.step is not None else "",
            f"rank {self.rank}" if self.rank else "",
            self.split if self.split != "train" else "",
            self.action if self.action in ("repaired", "skipped") else "",
        ]
        where = ", ".join(filter(None, places))
        text = f"hf_guard [{self.code}]{' ' if where else ''}{where}: {self.message}"
        if self.fix:
            text += f"\n  fix    {self.fix}"
        return "\n".join(map(escape, text.split("\n")))


class GuardError(RuntimeError):
    """A guard stopped the run. `findings` says why."""

    __module__ = "hf_guard"

    def __init__(self, findings: Iterable[Finding] | str) -> None:
        if isinstance(findings, str):  # torch rebuilds an error from its text to pass it out of a worker or a replica
            self.findings: list[Finding] = []
            super().__init__(findings)
            return
        self.findings = list(findings)
        shown = [str(finding) for finding in self.findings[:_MOST_IN_AN_ERROR]]
        if len(self.findings) > len(shown):
            shown.append(f"... and {len(self.findings) - len(shown)} more in this error's `findings`.")
        super().__init__("\n".join(shown))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings or str(self),), self.__dict__
