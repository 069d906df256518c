"""CSV and TSV."""

from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path

from hf_guard.files.cells import look_ahead, records
from hf_guard.files.decoding import Line
from hf_guard.files.layout import Layout, find_layout
from hf_guard.files.names import keys_for
from hf_guard.files.problem import excerpt, note, problem
from hf_guard.findings import plural


def table_rows(
    path: Path, lines: Iterator[Line], wanted: Sequence[str], columns: Sequence[str], usual_separator: str
) -> Iterator[dict[str, str]]:
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    start = look_ahead(lines)
    layout = find_layout(path, start, wanted, usual_separator) if start else None
    if layout is None:
        return
    separator, padded = layout.separator, layout.padded
    title = [line for line in start if line[0] < layout.first_line and line[1].strip(separator + " ")]
    body = records(path, chain((line for line in start if line[0] >= layout.first_line), lines), separator, padded)
    header = [cell.strip() for cell in next(body)[1]] if layout.has_header else None
    keys = keys_for(path, _names(path, layout, header, columns, wanted), wanted, layout.first_line)
    if title:
        note(path, f"{plural(len(title), 'line')} above the table taken as its title: {excerpt(title[0][1])}.")

    for number, cells in body:
        bare = [cell.strip() for cell in cells]
        if not any(bare):
            continue
        if bare == header and len(keys) > 1:
            note(path, "the header is repeated here, and is not taken as a row.", number)
            continue
        if len(layout.first_cells) == 1:
            cells = [separator.join(cells)]
        elif len(cells) < len(keys) or any(bare[len(keys) :]):
            raise problem(path, _miscount(cells, len(keys), separator), number)
        yield dict(zip(keys, bare if padded else cells, strict=False))


def _names(
    path: Path, layout: Layout, header: list[str] | None, columns: Sequence[str], wanted: Sequence[str]
) -> Sequence[str]:
    if header is not None:
        while len(header) > 1 and not header[-1]:
            header = header[:-1]
        return [name or f"column_{place}" for place, name in enumerate(header, 1)]
    if columns:
        return columns
    first = excerpt(layout.separator.join(layout.first_cells))
    if wanted:
        cause = f"no header names the columns {', '.join(wanted)}; the table begins with {first}. Add a header row."
        raise problem(path, cause, layout.first_line)
    note(path, f"{first} does not look like a header, so it is the first row.", layout.first_line)
    return [f"column_{place}" for place in range(1, len(layout.first_cells) + 1)]


def _miscount(cells: list[str], width: int, separator: str) -> str:
    fix = f"Quote the cell that holds a {separator!r}" if len(cells) > width else "It is cut short, or is no row"
    return (
        f"{excerpt(separator.join(cells))} has {plural(len(cells), 'cell')}, but the table has {width} columns. {fix}."
    )
