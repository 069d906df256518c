"""What every command prints with, and how it ends."""

import sys
from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from hf_guard.findings import Finding, escape, to_json

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print only the findings, as the lines of hf_guard.jsonl.")]

ACTION_STYLES = {"repaired": "green", "skipped": "yellow", "warned": "yellow", "raised": "red"}

_WIDTH_OF_A_FILE = 120


class ExitCode(IntEnum):
    CLEAN = 0
    FINDINGS = 1
    COULD_NOT_RUN = 2


class CannotRun(Exception):
    """Ends a command with its message on one line, and exit code 2."""


def console(*, stderr: bool = False) -> "Console":
    """Colour only on a terminal. Square brackets and colons are text, never markup."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if reconfigure := getattr(stream, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    terminal = stream.isatty()
    width = None if terminal else _WIDTH_OF_A_FILE
    return Console(file=stream, force_terminal=terminal, width=width, markup=False, emoji=False, highlight=False)


def text(content: object, style: str = "") -> "Text":
    """Users' text for a table cell or a line, with its control characters shown."""
    from rich.text import Text

    return Text(escape(content), style=style)


def table(*headers: str, numbers: Iterable[str] = ()) -> "Table":
    """The columns named in `numbers` are aligned right."""
    from rich.table import Column, Table

    right = set(numbers)
    columns = (Column(name, justify="right" if name in right else "left", overflow="fold") for name in headers)
    return Table(*columns, box=None, pad_edge=False)


def print_line(content: object = "", style: str = "", *, stderr: bool = False) -> None:
    """Never wrapped, so that paths can be copied and searched for."""
    console(stderr=stderr).print(text(content, style), soft_wrap=True)


def print_error(error: object) -> None:
    if isinstance(error, OSError) and error.filename and error.strerror:
        error = f"{error.filename}: {error.strerror}."
    print_line(f"hf-guard: {error}", "red", stderr=True)


def print_finding(finding: Finding) -> None:
    from rich.text import Text

    shown = Text(str(finding))
    shown.highlight_regex(r"\Ahf_guard \[.*?\]", f"bold {ACTION_STYLES[finding.action]}")
    console().print(shown, soft_wrap=True)


def print_json(findings: Iterable[Finding]) -> None:
    """UTF-8 like the log, whatever the terminal's encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.writelines(f"{to_json(finding)}\n".encode() for finding in findings)
    sys.stdout.buffer.flush()


def finish(found: object) -> NoReturn:
    raise typer.Exit(ExitCode.FINDINGS if found else ExitCode.CLEAN)
