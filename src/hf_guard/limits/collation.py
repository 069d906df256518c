"""Names the row and the field on which a dataset or a collator raised."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from hf_guard.common.signals import tolerating
from hf_guard.findings import Code
from hf_guard.findings.text import first_line
from hf_guard.limits.conventions import STANDARD_FIELDS
from hf_guard.limits.fault import Fault
from hf_guard.limits.fields import is_label
from hf_guard.limits.masks import MASKS
from hf_guard.limits.suspects import JOIN_FIX, WORDS_FIX

UNREADABLE_ROW = Code(
    "batch.unreadable-row",
    action="raise",
    meaning="The dataset or the collator raised: on ragged rows, `None`, text where numbers belong, or a damaged file.",
    response="Follows `on_bad_batch`, with the original error as the cause. An evaluation, or a stream that has "
    "ended, stops under `skip` too.",
    fix="Repair or drop the row that is named, or use a collator that pads the field.",
    bad="Trainer(..., data_collator=default_data_collator)  # the rows differ in length",
    good="Trainer(..., data_collator=DataCollatorWithPadding(tokenizer))",
)
_CODE = UNREADABLE_ROW.name
_BY_POSITION = (
    "Trainer asks for rows by position, and a DataFrame or a dictionary looks that up as a name. Pass "
    "Dataset.from_pandas(frame) or Dataset.from_dict(columns). In a class of your own, use frame.iloc[index]."
)
_WHOLE_DATASET = "Every row of this batch fails, so look at the dataset itself before you drop any row."
_LONGEST_COLUMN_NAME = 64


@dataclass
class Unreadable:
    """Stands in a batch for a row on which the dataset raised."""

    error: Exception
    index: Any = None

    @property
    def lacks_its_index(self) -> bool:
        return isinstance(self.error, KeyError) and [*map(str, self.error.args)] == [str(self.index)]


def diagnose(rows: Sequence[Any], collate: Callable[[list[Any]], Any], error: Exception) -> Fault:
    """Rows are blamed only if the others can be collated without them."""
    raised = f"{type(error).__name__}: {first_line(error)}"
    missing = error.args[0] if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str) else None
    everyone = tuple(range(len(rows)))

    if unread := tuple(position for position in everyone if isinstance(rows[position], Unreadable)):
        fails_everywhere = unread == everyone and len(rows) > 1
        if all(rows[position].lacks_its_index for position in unread):
            message = f"The dataset raised {raised}, which is the number of the row that it was asked for."
            return Fault(_CODE, None, message, _BY_POSITION, rows=unread)
        if missing and fails_everywhere and len(missing) <= _LONGEST_COLUMN_NAME:
            return _missing_column(missing, "dataset", raised)
        fix = _WHOLE_DATASET if fails_everywhere else "Repair or drop that row."
        return Fault(_CODE, missing, f"The dataset raised {raised}", fix, rows=unread)

    def passes(positions: Sequence[int], without: str | None = None) -> bool:
        with tolerating(Exception):
            collate([_copy(rows[position], without) for position in positions])
            return True
        return False

    records = [row for row in rows if isinstance(row, Mapping)]
    oddities = list(_oddities(records)) if len(records) == len(rows) else []
    if oddities and (field := next((name for name in records[0] if passes(everyone, without=name)), None)):
        oddities = [odd for odd in oddities if odd.field == field]
        own, beside = ([shape_of(row.get(name)) for row in records] for name in (field, "input_ids"))
        is_sound = not any(flaw_in(row.get(field)) for row in records)
        is_ragged = len(set(own)) > 1 and (own == beside or Counter(own).most_common(1)[0][1] <= len(own) / 2)
        if is_sound and is_ragged and len(set(beside)) > 1 and field != "input_ids":
            message = f"{field} differs in length from row to row; the other fields can be collated without it"
            return _quoting(Fault(_CODE, field, message, _padding_fix(field, records)), raised)
    for odd in [*oddities, *([_together(oddities)] if len(oddities) > 1 else [])]:
        rest = [position for position in everyone if position not in odd.rows]
        if rest and passes(rest):
            return _quoting(odd, raised)
    if missing and records and not any(missing in _kept(row, collate) for row in records):
        return _missing_column(missing, "collator", raised)
    alone = tuple(position for position in everyone if not passes([position]))
    if alone == everyone and (odd_everywhere := [odd for odd in oddities if odd.rows == everyone]):
        return _quoting(odd_everywhere[0], raised)
    blamed = alone if alone != everyone or len(rows) == 1 else ()
    return Fault(_CODE, None, f"The collator raised {raised}", "Repair those rows or the collator.", rows=blamed)


def _copy(row: Any, without: str | None) -> Any:
    return {name: value for name, value in row.items() if name != without} if isinstance(row, Mapping) else row


def _padding_fix(field: str, rows: Sequence[Mapping[str, Any]]) -> str:
    labels, ids = ([shape_of(row.get(name)) for row in rows] for name in ("labels", "input_ids"))
    if field not in (*STANDARD_FIELDS, *MASKS) or not all(len(shape) == 1 for shape in ids):
        return f"Use a collator that pads {field}, or remove that column."
    if len(set(labels)) == 1:
        return "Use data_collator=DataCollatorWithPadding(tokenizer)."
    fix = "Use data_collator=DataCollatorForSeq2Seq(tokenizer), which keeps the labels and pads them with -100."
    return fix if labels == ids else f"{fix} {WORDS_FIX} For a causal model padding is not enough. {JOIN_FIX}"


def _kept(row: Mapping[str, Any], collate: Any) -> set[str]:
    return set(row) & set(getattr(collate, "signature_columns", row))


def _missing_column(name: str, culprit: str, raised: str) -> Fault:
    return Fault(
        "batch.missing-column",
        name,
        f"The {culprit} asks for the column {name!r}, which no row has ({raised}).",
        "Add that column. If the dataset has it, set remove_unused_columns=False in TrainingArguments.",
    )


def _quoting(odd: Fault, raised: str) -> Fault:
    return Fault(_CODE, odd.field, f"{odd.message}, and the collator raised {raised}", odd.fix, rows=odd.rows)


def _together(oddities: list[Fault]) -> Fault:
    rows = tuple(dict.fromkeys(row for odd in oddities for row in odd.rows))
    return Fault(_CODE, oddities[0].field, oddities[0].message, oddities[0].fix, rows=rows)


def _oddities(rows: list[Mapping[str, Any]]) -> Iterator[Fault]:
    fields = list(dict.fromkeys(field for row in rows for field in row))
    for field in fields:
        flaws = [flaw_in(row[field]) if field in row else "is missing" for row in rows]
        if odd := tuple(position for position, flaw in enumerate(flaws) if flaw):
            yield Fault(_CODE, field, f"{field} {flaws[odd[0]]}", _numbers_fix(field, rows[odd[0]]), rows=odd)
    for field in fields:
        shapes = [shape_of(row.get(field)) for row in rows]
        beside = [shape_of(row.get("input_ids")) for row in rows]
        if len(set(beside)) > 1 and field != "input_ids" and sum(map(tuple.__eq__, shapes, beside)) > len(rows) / 2:
            usual, others = beside, "input_ids has"
        else:
            usual, others = [Counter(shapes).most_common(1)[0][0]] * len(rows), "other rows have"
        if odd := tuple(position for position in range(len(rows)) if shapes[position] != usual[position]):
            yield Fault(
                _CODE,
                field,
                f"{field} has shape {list(shapes[odd[0]])} where {others} {list(usual[odd[0]])}",
                _shape_fix(field, rows, rows[odd[0]]),
                rows=odd,
            )


def _numbers_fix(field: str, row: Mapping[str, Any]) -> str:
    if field in ("label", "labels") and isinstance(row.get(field), str):
        return "Map each class name to its number, with one label2id for all splits. Tokenize a target that is text."
    is_needed = field in STANDARD_FIELDS or is_label(field)
    return f"Give {field} numbers in every row, or drop the rows{'' if is_needed else ' or the column'}."


def _shape_fix(field: str, rows: Sequence[Mapping[str, Any]], odd: Mapping[str, Any]) -> str:
    """A collator that pads takes the fields of one row to have one length."""
    lengths = {shape_of(odd[name]) for name in ("input_ids", "attention_mask") if name in odd}
    if field in ("input_ids", "attention_mask") and len(lengths) > 1:
        return "Tokenize those rows again, so that input_ids and attention_mask have one length, or drop them."
    return f"Give {field} one shape in every row, or pad it. {_padding_fix(field, rows)}"


def flaw_in(value: Any) -> str | None:
    if value is None:
        return "is None"
    if isinstance(value, str | bytes):
        return f"is the text {value[:40]!r}"
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return f"is {value}, which does not fit 64 bits"
    if isinstance(value, list | tuple) and not all(isinstance(item, float) for item in value):
        flaw = next(filter(None, map(flaw_in, value)), None)
        return flaw.replace("is ", "holds ", 1) if flaw and flaw.startswith("is ") else flaw
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return () if isinstance(value, Number) else tuple(getattr(value, "shape", ()))
