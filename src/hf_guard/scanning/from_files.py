"""A scan of data files, as the command line asks for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from hf_guard.scanning.chunks import from_arrow, from_rows, wanted_fields
from hf_guard.scanning.judge import Judge
from hf_guard.scanning.models import load_tokenizer
from hf_guard.scanning.report import CannotScan, ScanReport
from hf_guard.scanning.sieve import Chunk, Sieve
from hf_guard.scanning.sources import pieces
from hf_guard.scanning.texts import Tokenizing, label_reader, parsed, text_columns


@dataclass
class Reading:
    tokenizer: str
    text_columns: Sequence[str] = ()
    max_length: int | None = None
    encoding: str | None = None


def scan_files(files: Sequence[Path], model: nn.Module, reading: Reading, advance: Callable[[int], Any]) -> ScanReport:
    """Rows are numbered through all the files, in the order given."""
    tokenizer = None
    with suppress(CannotScan):  # tokenized data needs one only to quote its rows
        tokenizer = load_tokenizer(reading.tokenizer)
    judge = Judge(model, tokenizer)
    sieve = Sieve(judge)
    for file in files:
        for chunk in _File(judge, getattr(model, "config", None), reading, tokenizer).chunks(file):
            sieve.take(chunk)
            advance(chunk.size)
    if not judge.rows:
        raise CannotScan("The data has no rows.")
    sieve.finish()
    return judge.report()


class _File:
    def __init__(self, judge: Judge, config: Any, reading: Reading, tokenizer: Any) -> None:
        self._judge, self._config, self._reading, self._tokenizer = judge, config, reading, tokenizer
        self._tokenize: Tokenizing | None = None
        self._fields: dict[str, str] = {}
        self._readers: dict[str, Callable[[Any], Any]] = {}

    def chunks(self, file: Path) -> Iterator[Chunk]:
        for piece in pieces(file, self._reading.text_columns, self._reading.encoding):
            if not isinstance(piece, list) and self._is_tokenized(piece.schema.names):
                self._fields = self._fields or self._choose_fields(piece.schema.names)
                yield from from_arrow(piece, self._fields)
            elif rows := piece if isinstance(piece, list) else piece.to_pylist():
                yield self._from_rows(rows)

    def _is_tokenized(self, columns: Sequence[str]) -> bool:
        return not self._reading.text_columns and bool(self._judge.fields(columns).keys() - {"labels"})

    def _from_rows(self, rows: list[dict[str, Any]]) -> Chunk:
        if not self._fields and not self._is_tokenized(list(rows[0])):
            columns = text_columns(rows, self._reading.text_columns)
            tokenizer = self._tokenizer or load_tokenizer(self._reading.tokenizer)
            self._tokenize = Tokenizing(tokenizer, columns, self._reading.max_length)
        rows = self._tokenize(rows) if self._tokenize else rows
        if not self._fields:
            self._fields = self._choose_fields(list(rows[0]))
            self._readers = dict.fromkeys(self._fields.values(), parsed)
            if column := self._fields.get("labels"):
                self._choose_label_reader(rows, column)
        read = [{column: reader(row.get(column)) for column, reader in self._readers.items()} for row in rows]
        return from_rows(read, self._fields)

    def _choose_fields(self, columns: Sequence[str]) -> dict[str, str]:
        fields = wanted_fields(self._judge, columns)
        if "labels" not in fields and {"label", "labels"}.intersection(columns):
            self._cannot_check("labels (this model has no head; say which is meant with --task)")
        return fields

    def _choose_label_reader(self, rows: list[dict[str, Any]], column: str) -> None:
        reader = label_reader(rows, column, self._config)
        for_tokens = self._judge.inspector.conventions.backbone.get_output_embeddings() is not None
        if self._tokenize and for_tokens:
            self._cannot_check("labels (the model's head predicts tokens; say which is meant with --task)")
        elif reader is None:
            self._cannot_check("labels (they are names that the model's label2id does not have)")
        else:
            self._readers[column] = reader
            return
        del self._fields["labels"], self._readers[column]

    def _cannot_check(self, what: str) -> None:
        if what not in self._judge.unchecked:
            self._judge.unchecked.append(what)
