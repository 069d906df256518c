"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_guard.files.decoding import MOST_CHARACTERS, too_long
from hf_guard.files.names import keys_for
from hf_guard.files.problem import FileProblem, excerpt, problem

_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, blocks: Iterator[str], wanted: Sequence[str], one_a_line: bool) -> Iterator[dict[str, Any]]:
    values = _Scanner(path, blocks).values()
    first = list(islice(values, 2))
    if len(first) == 1 and first[0][2] and not one_a_line:
        line, document, _ = first[0]
        first = [(line, row, False) for row in _rows_within(path, document)]
    names, keys = None, []
    for line, value, _ in chain(first, values):
        row = {"text": value} if isinstance(value, str) else value
        if not isinstance(row, dict):
            raise problem(
                path, f'a row must be an object such as {{"text": ...}}, not {excerpt(json.dumps(row))}.', line
            )
        if names != list(row):
            names = list(row)
            keys = keys_for(path, names, wanted, line)
        yield dict(zip(keys, row.values(), strict=True))


def _rows_within(path: Path, document: Any) -> list[Any]:
    """A file that is one object holds its rows under a key, or as columns, or is itself the one row."""
    if not isinstance(document, dict) or not document:
        return [document]
    parts = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names, rows = list(map(str, document["columns"])), document["data"]
        if all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(names, row, strict=True)) for row in rows]
    tables = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(tables) > 1:
        raise problem(path, f"there are rows under each of {', '.join(tables)}. Save each list as a file of its own.")
    if tables:
        return document[tables[0]]
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        if not all(key.isdigit() for key in parts[0]):
            return parts
        return [{name: column[key] for name, column in document.items()} for key in parts[0]]
    columns = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    if columns and any(not part or isinstance(part[0], str | list) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    return [document]


class _Scanner:
    """Takes one value after another from the text, and holds little more than the current one."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self.path, self.blocks = path, blocks
        self.text, self.at, self.line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any, bool]]:
        """Each value's line, the value, and whether it stands alone rather than in a top-level list."""
        while mark := self._peek():
            if mark != "[":
                yield self.line, self._value(), True
                self._take(",")
                continue
            self._take("[")
            while not self._take("]"):
                if not self._peek():
                    raise self._cut_short()
                yield self.line, self._value(), False
                if not self._take(",") and self._peek() not in ("]", ""):
                    raise problem(self.path, "this is not valid JSON: a comma is missing between rows.", self.line)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with a line end after it is not for want of more text.
                if self.text.find("\n", error.pos) >= 0:
                    raise self._invalid(error) from None
                if len(self.text) - self.at > MOST_CHARACTERS:
                    raise too_long(self.path, self.line) from None
                ran_out = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 6
                invalid = self._cut_short() if ran_out else self._invalid(error)
                if not self._read_more():
                    raise invalid from None
            except (RecursionError, ValueError) as error:
                raise problem(self.path, f"this row cannot be read: {error}.", self.line) from None
            else:
                if end - self.at > MOST_CHARACTERS:
                    raise too_long(self.path, self.line)
                self._move_to(end)
                return value

    def _invalid(self, error: json.JSONDecodeError) -> FileProblem:
        near = excerpt(self.text[max(self.at, error.pos - 20) : error.pos + 20])
        line = self.line + self.text.count("\n", self.at, error.pos)
        return problem(self.path, f"this is not valid JSON ({error.msg.removesuffix(' at')}) near {near}.", line)

    def _cut_short(self) -> FileProblem:
        return problem(self.path, "the file ends in the middle of its JSON, so it is cut short.", self.line)

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self.at += 1
        return found

    def _peek(self) -> str:
        while not (content := _CONTENT.search(self.text, self.at)):
            self._move_to(len(self.text))
            if not self._read_more():
                return ""
        self._move_to(content.start())
        return content[0]

    def _move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long row is not parsed again for every block."""
        held = self.text[self.at :]
        more, size = [], 0
        while size <= len(held) and (block := next(self.blocks, "")):
            more.append(block)
            size += len(block)
        self.text, self.at = held + "".join(more), 0
        return bool(more)
