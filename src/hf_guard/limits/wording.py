"""Turns a fault into a finding: which dataset row, its text."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from hf_guard.common.signals import tolerating
from hf_guard.findings import Action, Finding, describe, listing
from hf_guard.limits.fault import Fault
from hf_guard.limits.fields import Batch, row_count
from hf_guard.limits.row_names import JoinedRowFormat

_TOKENS_AROUND = 8
_TOKENS_OF_A_ROW = 24


def tokenizer_of(processing_class: Any) -> Any:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    return tokenizer if hasattr(tokenizer, "convert_ids_to_tokens") else None


def to_finding(
    fault: Fault,
    action: Action,
    batch: Batch,
    rows: Sequence[int] = (),
    dataset: str = "dataset[{}]",
    tokenizer: Any = None,
    note: str | None = None,
    text: str = "",
) -> Finding:
    """`rows` are the dataset rows that the batch was made from, and `dataset` shows how one is written.

    Without `culprits`, the fault's own rows are trusted only if the batch has one row for each. `text` helps to
    recognise the row, where the batch has no tokens to quote.
    """
    batch = fault.made or batch
    lines_up = row_count(batch) in (0, len(rows))
    positions = fault.culprits or ((0,) if len(rows) == 1 and fault.rows else fault.rows if lines_up else ())
    positions = positions or _joined_row(fault, batch, len(rows))
    known = bool(positions) and all(position < len(rows) for position in positions)
    blamed = [int(rows[position]) for position in (positions if known else range(len(rows)))]
    if isinstance(dataset, JoinedRowFormat) and len({dataset.locate(row)[0] for row in blamed}) == 1:
        located = [*map(dataset.locate, blamed)]
        dataset, blamed = located[0][0], [row for _, row in located]
    quote = f'"{text}"' if (text := text or _excerpt(fault, batch, tokenizer)) else ""
    if known:
        row = ": ".join(filter(None, [dataset.format(blamed[0]), quote]))
        others: list[Any] = [each for each in dict.fromkeys(blamed) if each != blamed[0]]
        others = list(map(dataset.format, others)) if isinstance(dataset, JoinedRowFormat) else others
        row += f" (also {listing(others)})" if others else ""
    else:
        row = f"in the batch of {dataset.format(listing(blamed, 8))}" if blamed else quote
    message = describe(fault.message, row=row, cause=fault.cause, note=note)
    return Finding(fault.code, action, message, fault.fix, field=fault.field, rows=tuple(dict.fromkeys(blamed)))


def _joined_row(fault: Fault, batch: Batch, count: int) -> tuple[int, ...]:
    """Which of the `count` rows that a collator laid end to end holds the fault: positions start again at each."""
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.shape[:-1] != (1,) or len(fault.index) != 2:
        return ()
    starts = positions[0] == positions[0, 0]
    return (int(starts[: fault.index[1] + 1].sum()) - 1,) if starts.sum() == count else ()


def _excerpt(fault: Fault, batch: Batch, tokenizer: Any) -> str:
    if tokenizer is None or not fault.rows:
        return ""
    own = fault.field is not None and fault.field.endswith("input_ids")
    ids, field = batch.get(fault.field if own and fault.field else "input_ids"), batch.get(fault.field or "")
    if fault.field == "labels" and isinstance(field, Tensor) and field.ndim == 2 and not field.is_floating_point():
        ids = ids if isinstance(ids, Tensor) and ids.shape == field.shape else field  # a target text
    if not isinstance(ids, Tensor) or ids.ndim < 2 or ids.is_floating_point() or fault.rows[0] >= len(ids):
        return ""
    aligned = len(fault.index) >= ids.ndim and isinstance(field, Tensor) and field.shape[: ids.ndim] == ids.shape
    if not aligned or fault.index[0] != fault.rows[0]:
        tokens = ids[fault.rows[0]].flatten()
        return _words(tokens[:_TOKENS_OF_A_ROW], tokenizer) + " ..." * (len(tokens) > _TOKENS_OF_A_ROW)
    tokens, place = ids[fault.index[: ids.ndim - 1]], fault.index[ids.ndim - 1]
    start, end = max(0, place - _TOKENS_AROUND), place + 1 + _TOKENS_AROUND
    pieces = [
        "..." * (start > 0),
        _words(tokens[start:place], tokenizer),
        f">>{decoded([int(tokens[place])], tokenizer).strip()}<<",
        _words(tokens[place + 1 : end], tokenizer),
        "..." * (end < len(tokens)),
    ]
    return " ".join(filter(None, pieces))


def _words(ids: Tensor, tokenizer: Any) -> str:
    return decoded([id for id in ids.tolist() if id != tokenizer.pad_token_id], tokenizer).strip()


def decoded(ids: list[int], tokenizer: Any) -> str:
    """An id that the tokenizer does not have is written as `<30522>`."""
    size = len(tokenizer or ())
    runs = groupby(ids, lambda id: 0 <= id < size)
    return "".join(text_or_ids([*run], tokenizer) if known else "".join(map("<{}>".format, run)) for known, run in runs)


def text_or_ids(ids: list[int], tokenizer: Any, **options: bool) -> str:
    with tolerating(Exception):  # no tokenizer, or an id that it does not have
        if None not in tokenizer.convert_ids_to_tokens(ids):
            return str(tokenizer.decode(ids, **options))
    return " ".join(map(str, ids))
