"""Rows as a file holds them, made into the model's fields: numbers parsed, raw text tokenized."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hf_guard.files import find_column
from hf_guard.findings import listing
from hf_guard.scanning.report import CannotScan

_NOT_THE_TEXT = re.compile(r"(.*[\s_-])?(labels?|ids?|idx|index|target|class|url|source)|unnamed.*|", re.IGNORECASE)
_NUMBERS = re.compile(r"\[?\s*-?\d+([\s,]+-?\d+)*\s*\]?")


def parsed(cell: Any) -> Any:
    """A table's cell as the number or the list that it spells, also as NumPy prints one."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _NUMBERS.fullmatch(text) and (text.startswith("[") or " " in text):
        return [int(number) for number in re.findall(r"-?\d+", text)]
    for number in (int, float):
        with suppress(ValueError):
            return number(text.replace(",", "."))
    return cell if text else None


def text_columns(rows: Sequence[Mapping[str, Any]], named: Sequence[str]) -> list[str]:
    columns = list(rows[0])
    for name in named:
        if not find_column(name, columns):
            raise CannotScan(f"There is no column {name!r}. The columns are: {listing(columns, 12)}.")
    if named or find_column("text", columns):
        return [find_column(name, columns) or name for name in named or ["text"]]
    found = [name for name in columns if not _NOT_THE_TEXT.fullmatch(name) and _mostly_words(rows, name)]
    if len(found) in (1, 2):
        return found
    raise CannotScan(
        f"The data has no column that the model takes, such as input_ids, and {'several' if found else 'none'} "
        f"that may be its text. Name one or two with --text-column: {listing(columns, 12)}."
    )


def _mostly_words(rows: Sequence[Mapping[str, Any]], name: str) -> bool:
    return sum(isinstance(parsed(row.get(name)), str) for row in rows) > len(rows) / 2


class Tokenizing:
    def __init__(self, tokenizer: Any, columns: list[str], max_length: int | None) -> None:
        self._tokenizer, self._columns = tokenizer, columns
        self._options = {"truncation": max_length is not None, "max_length": max_length, "verbose": False}

    def __call__(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        sides = [[row.get(column) for row in rows] for column in self._columns]
        encoded = self._tokenizer(*([_text(cell) for cell in side] for side in sides), **self._options)
        whole = [all(side[place] is not None for side in sides) for place in range(len(rows))]
        return [
            {**row, **{name: values[place] for name, values in encoded.items()}} | ({} if whole[place] else _NO_TEXT)
            for place, row in enumerate(rows)
        ]


_NO_TEXT = {"input_ids": None}


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).encode(errors="replace").decode()


def label_reader(rows: Sequence[Mapping[str, Any]], column: str, config: Any) -> Callable[[Any], Any] | None:
    """None where the labels are names that the model's config does not number."""
    numbers = {str(name).casefold(): number for name, number in (getattr(config, "label2id", None) or {}).items()}

    def read(cell: Any) -> Any:
        value = parsed(cell)
        return numbers.get(value.strip().casefold(), value) if isinstance(value, str) else value

    return None if sum(isinstance(read(row.get(column)), str) for row in rows) > len(rows) / 2 else read
