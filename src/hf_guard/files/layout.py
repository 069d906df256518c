"""A table's separator and header, told from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hf_guard.files.cells import Record, records
from hf_guard.files.decoding import Line
from hf_guard.files.names import find_column
from hf_guard.files.problem import FileProblem

_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 20
_NOT_A_NAME = re.compile(r"[-+]?[\d.,:/ -]*\d|.{60,}|.* .* .*[.!?]|\[.*\]", re.DOTALL)


@dataclass
class Layout:
    separator: str
    first_line: int  # of the header, or of the first row where there is none
    first_cells: list[str]
    has_header: bool
    evidence: tuple[float, ...] = ()

    @property
    def padded(self) -> bool:
        """Whether cells are typed with a space after each separator."""
        return self.has_header and any(cell.startswith(" ") and cell.strip() for cell in self.first_cells)


def find_layout(path: Path, start: list[Line], wanted: Sequence[str], usual: str) -> Layout | None:
    """The reading that explains `start` best; `usual` is the separator that wins a tie. None if there is no row."""
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', start[0][1], re.IGNORECASE):
        return _layout(path, start[1:], wanted, declared[1])
    layouts = [_layout(path, start, wanted, separator) for separator in dict.fromkeys(usual + _SEPARATORS)]
    return max(filter(None, layouts), key=lambda layout: layout.evidence, default=None)


def _layout(path: Path, start: list[Line], wanted: Sequence[str], separator: str) -> Layout | None:
    rows: list[Record] = []
    with suppress(FileProblem):  # reported when the rows are read, if this is the separator
        for row in records(path, start, separator):
            if _filled(row[1]):
                rows.append(row)
    if not rows:
        texts = [line for line in start if line[1].strip(_SEPARATORS + ' "')]
        return Layout(separator, texts[0][0], texts[0][1].split(separator), False, (-1,)) if texts else None

    def found(cells: list[str]) -> int:
        return sum(find_column(name, [cell.strip(' "') for cell in cells]) is not None for name in wanted)

    line, cells = max(rows[:_MOST_TITLE_ROWS], key=lambda row: found(row[1]))
    has_header = found(cells) > 0
    if not has_header:
        (line, cells), has_header = _first_row(rows)
    widths = [len(row) for number, row in rows if number >= line]
    agreement = widths.count(len(cells)) / len(widths)
    is_table = len(cells) > 1 and (agreement > 0.5 or has_header and line == rows[0][0])
    evidence = (found(cells), is_table and has_header, is_table, agreement if is_table else 0, -line)
    return Layout(separator, line, cells, has_header, evidence)


def _first_row(rows: list[Record]) -> tuple[Record, bool]:
    """The table's first row below any title, and whether it holds names."""
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    top = rows[:_MOST_TITLE_ROWS]
    fullest = max(_filled(cells) for _, cells in top)

    def belongs(cells: list[str]) -> bool:
        # A spreadsheet pads a title with empty cells, and pandas leaves the first name empty.
        return len(cells) >= width - 1 and _filled(cells) + (not cells[0].strip()) >= min(2, fullest)

    table = [row for row in top if belongs(row[1]) and not row[1][0].startswith("# ")] or top
    first = table[0]
    if len(first[1]) != width or not _are_names(first[1]):
        # Lines such as "Exported, 3 May 2024" have cells too. A gap, or their width, sets them apart.
        for above, row in zip(table[:4], table[1:], strict=False):
            if (row[0] > above[0] + 1 or len(above[1]) != width) and len(row[1]) == width and _are_names(row[1]):
                return row, True
    if _are_names(first[1]):
        return first, True
    if first is not top[0] and re.fullmatch(r"\w+", "".join(top[0][1])) and len(top[0][1]) == 1:
        return top[0], True  # one column, whose text has separators in it
    return first, False


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _are_names(cells: list[str]) -> bool:
    return not any(_NOT_A_NAME.fullmatch(cell.strip()) for cell in cells)
