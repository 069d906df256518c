"""Reads `hf_guard.jsonl` back, also after a killed run, an editor or a shell's redirection has had it."""

import codecs
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from hf_guard.findings.finding import Action, Finding

_OPTIONAL = {"fix": str, "step": int, "rank": int, "split": str, "field": str, "rows": list}


@dataclass(frozen=True)
class Log:
    findings: list[Finding]
    unread: dict[int, str]
    """Why each other line, counted from 1, was left out."""


def read_log(path: str | os.PathLike[str]) -> Log:
    log = Log([], {})
    for number, record in _records(_decode(Path(path).read_bytes())):
        if fault := record if isinstance(record, _Unreadable) else _fault_in(record):
            log.unread[number] = str(fault)
        else:
            # Keys that a later version added are passed over.
            known = {name: record[name] for name in _OPTIONAL if record.get(name) is not None}
            log.findings.append(Finding(record["code"], record["action"], record["message"], **known))
    return log


class _Unreadable(Exception):
    pass


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    if not encoding.startswith("utf-8") and (content[:1] in b"{\xff\xfe" or content[1:2] == b"{"):
        return content.decode(encoding, errors="replace")
    # Bytes that are not UTF-8 stay visible as escapes: which code page they were in cannot be known.
    return content.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")


def _records(content: str) -> Iterator[tuple[int, Any]]:
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(content.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        # A crash can leave zeros behind, and joined files leave their marks in the middle.
        if not (line := line.strip(" \t\x00\x1a\ufeff")):
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError):
            yield number, _Unreadable("is cut short" if line.startswith('{"') else "is not one JSON object")


def _fault_in(record: Any) -> str | None:
    if not isinstance(record, dict):
        return "is not one JSON object"
    for name in ("code", "action", "message"):
        if not isinstance(record.get(name), str):
            return f"has no {name!r}"
    if record["action"] not in get_args(Action):
        return f"has the unknown action {record['action']!r}"
    for name, kind in _OPTIONAL.items():
        if record.get(name) is not None and type(record[name]) is not kind:
            return f"has {type(record[name]).__name__} for {name!r}, not {kind.__name__}"
    if any(type(row) is not int for row in record.get("rows") or ()):
        return "has 'rows' that are not whole numbers"
    return None
