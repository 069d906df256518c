"""`hf-guard report`."""

from pathlib import Path
from typing import Annotated

import typer

from hf_guard.cli.console import (
    ACTION_STYLES,
    CannotRun,
    JsonOption,
    console,
    finish,
    print_finding,
    print_json,
    print_line,
    table,
    text,
)
from hf_guard.findings import LOG_NAME, Finding, listing, plural
from hf_guard.findings.reading import Log, read_log


def report(
    path: Annotated[Path, typer.Argument(metavar="DIR", help=f"A Trainer's output folder, or its {LOG_NAME}.")],
    as_json: JsonOption = False,
) -> None:
    """Sum up the findings of a run."""
    file = _log_in(path)
    log = read_log(file) if file else Log([], {})
    unread = [f"line {number} {why}" for number, why in log.unread.items()]
    if unread and not log.findings:
        raise CannotRun(f"{file} holds no finding that can be read: {listing(unread, 1)}.")
    if unread:
        print_line(f"hf-guard: left out of {file}: {listing(unread, 3)}.", "yellow", stderr=True)
    if as_json:
        print_json(log.findings)
    elif log.findings:
        _print_summary(log.findings)
    elif file:
        print_line(f"No findings: {file} is empty.")
    else:
        print_line(f"No findings: {path} has no {LOG_NAME}. A guarded run writes it at its first finding.")
    finish(log.findings)


def _log_in(path: Path) -> Path | None:
    if not path.exists():
        raise CannotRun(f"{path} does not exist.")
    if not path.is_dir():
        return path
    if (path / LOG_NAME).exists():
        return path / LOG_NAME
    # "No findings" would mislead someone who is one folder off.
    near = [*sorted(path.glob(f"*/{LOG_NAME}"))]
    if path.absolute().name.startswith("checkpoint-"):
        near += path.absolute().parent.glob(LOG_NAME)
    if near:
        raise CannotRun(f"{path} has no {LOG_NAME}. Did you mean {listing((log.parent for log in near), 3)}?")
    return None


def _print_summary(findings: list[Finding]) -> None:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.action), []).append(finding)

    rows = table("code", "action", "findings", "steps", "ranks", "rows", numbers=["findings"])
    for (code, action), group in groups.items():
        ranks = sorted({finding.rank for finding in group if finding.rank is not None})
        cells = (f"{len(group):,}", _steps(group), listing(ranks, 4), _rows(group))
        rows.add_row(text(code), text(action, ACTION_STYLES[action]), *map(text, cells))
    console().print(rows)
    for group in groups.values():
        print_line()
        print_finding(group[0])
    print_line()
    print_line(f"{plural(len(findings), 'finding')}. The first of each kind is shown; --json prints all.", "bold")


def _steps(group: list[Finding]) -> str:
    steps = sorted({finding.step for finding in group if finding.step is not None})
    return f"{steps[0]}..{steps[-1]}" if len(steps) > 3 else listing(steps)


def _rows(group: list[Finding]) -> str:
    by_split: dict[str | None, set[int]] = {}
    for finding in group:
        by_split.setdefault(finding.split, set()).update(finding.rows)
    return "; ".join(f"{split or ''} {listing(sorted(rows))}".lstrip() for split, rows in by_split.items() if rows)
