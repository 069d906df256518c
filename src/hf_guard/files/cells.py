"""Lines cut into cells, with `"` as a quoting mark or as an ordinary character, whichever the file means."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from hf_guard.files.decoding import MOST_CHARACTERS, Line, too_long
from hf_guard.files.problem import excerpt, problem

Record = tuple[int, list[str]]

_LINES_AHEAD = 1000
_CHARACTERS_AHEAD = 2_000_000
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*"(?![^\t\n])')


def look_ahead(lines: Iterator[Line]) -> list[Line]:
    """The next lines: enough to tell a file's habits by."""
    taken, size = [], 0
    for line in islice(lines, _LINES_AHEAD):
        taken.append(line)
        size += len(line[1])
        if size > _CHARACTERS_AHEAD and len(taken) > 2:
            break
    return taken


def records(path: Path, lines: Iterable[Line], separator: str, padded: bool = False) -> Iterator[Record]:
    """Each row's first line number and cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS + 1))
    rest = iter(lines)
    quoting = None if separator == "\t" else True
    while line := next(rest, None):
        number, text = line
        if quoting is None and '"' in text:
            ahead = look_ahead(rest)
            quoting = _tabs_are_quoted([text, *(later for _, later in ahead)])
            rest = chain(ahead, rest)
        if quoting and '"' in text:
            yield number, _quoted_record(path, line, rest, separator, padded)
        else:
            yield number, text.split(separator)


def _tabs_are_quoted(texts: list[str]) -> bool:
    """Spreadsheets and pandas quote every cell that has a `"`. Corpora such as GLUE quote nothing."""
    whole = "\n".join(texts)
    cells = _QUOTED_CELL.findall(whole)
    outside = _QUOTED_CELL.sub("", whole)
    if len(texts) > _LINES_AHEAD or len(whole) > _CHARACTERS_AHEAD:
        outside = re.sub(r'(?<![^\t\n])"(?:[^"]|"")*\Z', "", outside)  # a cell that the sample ends inside
    if '"' in outside or not cells:
        return False
    every_line_is_a_row = len({text.count("\t") for text in texts if text}) == 1 and "\t" in texts[0]
    return not (every_line_is_a_row and any("\n" in cell for cell in cells))


def _quoted_record(path: Path, first: Line, rest: Iterator[Line], separator: str, padded: bool) -> list[str]:
    number, text = first
    taken = [text]

    def feed() -> Iterator[str]:
        yield text + "\n"
        size = len(text)
        for _, more in rest:
            size += len(more) + 1
            if size > MOST_CHARACTERS:
                raise too_long(path, number)
            taken.append(more)
            yield more + "\n"
        raise problem(path, f'a " is never closed in {excerpt(text)}: it is stray, or the file is cut short.', number)

    stray = f'the " in {excerpt(text)} would join several lines into one row. Quote that cell, and double each " in it.'
    try:
        cells = next(csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=padded))
    except csv.Error:
        if len(taken) > 1:
            raise problem(path, stray, number) from None
        return _loosely_quoted(text, separator)
    if separator == "\t" and len(taken) > 1 and {line.count("\t") for line in taken} == {len(cells) - 1} != {0}:
        raise problem(path, stray, number)
    return cells


def _loosely_quoted(text: str, separator: str) -> list[str]:
    """A line such as `"Hi" she said,"a, b" ,1`: only a cell that is quoted from end to end loses its marks."""
    mark = re.escape(separator)
    found = re.findall(rf' *"((?:[^"]|"")*)" *{mark}|([^{mark}]*){mark}', text + separator)
    return [quoted.replace('""', '"') or bare for quoted, bare in found]
