"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hf_guard.files.problem import FileProblem, note, problem

Line = tuple[int, str]

MOST_CHARACTERS = 32_000_000  # in one row

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_BLOCK = 1 << 18
_BLOCKS_SEARCHED = 64
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet's workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document. Save it as CSV or plain text",
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"PAR1\x15": "a Parquet file, not text",
    b"%PDF-": "a PDF document, not text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# What spreadsheets and editors write where they do not write Unicode.
_CODE_PAGES = ["cp1252", "cp949", "cp932", "gb18030", "cp950", "euc_jp", "cp1251", "cp1250", "cp1253", "cp1254"]
_CODE_PAGES += ["cp1255", "cp1256", "cp874", "koi8_r", "mac_roman"]
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_WESTERN = re.compile("[ -~\xa0À-ÖØ-öø-ÿŒœ‘’“”„«»–—…•€£°§©®™¿¡½×·\\s]*")


def lines(path: Path, encoding: str) -> Iterator[Line]:
    """Each line with its number, without its end."""
    with _text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MOST_CHARACTERS + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > MOST_CHARACTERS:
                raise too_long(path, number)
            yield number, _checked(path, line, number, encoding).lstrip("\ufeff").rstrip("\x1a")


def blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text in pieces that pay no regard to lines, for a format that may have only one."""
    number = 1
    with _text(path, encoding) as stream:
        while block := stream.read(_BLOCK):
            yield _checked(path, block, number, encoding)
            number += block.count("\n")


def too_long(path: Path, line: int) -> FileProblem:
    return problem(path, f"this row is longer than the limit of {MOST_CHARACTERS:,} characters. Split it.", line)


def find_encoding(path: Path) -> str:
    with _bytes(path) as stream:
        sample = stream.read(_BLOCK)
        if encoding := _evident_encoding(path, sample):
            return encoding
        for _ in range(_BLOCKS_SEARCHED):
            if not sample or not sample.isascii():
                break
            sample = stream.read(_BLOCK)
        sample += stream.readline(_BLOCK)
    text = sample.decode("utf-8", "surrogateescape")
    undecoded = len(_UNDECODED.findall(text))
    decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
    if undecoded <= decoded:
        return "utf-8"  # a damaged character is reported at its line
    encoding = _guess_code_page(sample)
    if encoding is None:
        raise problem(path, "the text is not UTF-8, and its encoding cannot be told. Save it as UTF-8.")
    shown = re.search(r".{0,20}[^\x00-\x7f].{0,20}", sample.decode(encoding, "replace"))
    note(path, f"not UTF-8, so read as {encoding}: {shown and shown[0].strip()!r}. If that is wrong, save it as UTF-8.")
    return encoding


def _evident_encoding(path: Path, start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise problem(path, f"this is {kind}.")
    if len(_CONTROL.findall(start)) * 50 <= len(start):
        return None
    even, odd = start[::2].count(0), start[1::2].count(0)
    if min(even, odd) * 4 < max(even, odd):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        text = start[:-2].decode(encoding, "replace")
        if sum(not (character.isprintable() or character.isspace()) for character in text) * 100 <= len(text):
            return encoding
    raise problem(path, "this is a binary file, not text.")


def _guess_code_page(sample: bytes) -> str | None:
    # Detectors need more evidence than the few accents and curly quotes of a Western European text.
    if _WESTERN.fullmatch(sample.decode("cp1252", "replace")) and not re.search(rb"[\x80-\xff]{4}", sample):
        return "cp1252"
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        return None
    best = from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    return best.encoding if best else None


def _checked(path: Path, text: str, first_line: int, encoding: str) -> str:
    if "\0" in text:
        at, cause = text.index("\0"), "there is a zero byte, so the file is damaged or is not text."
    elif not text.isascii() and (bad := _UNDECODED.search(text)):
        at = bad.start()
        cause = (
            f"byte {ord(bad[0]) & 0xFF:#x} is not valid {encoding}: the file is cut short, damaged, "
            "or in another encoding. Save it again as UTF-8."
        )
    else:
        return text
    raise problem(path, cause, first_line + text.count("\n", 0, at))


@contextmanager
def _text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with _bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, "surrogateescape")
        except UnicodeError as error:
            raise problem(path, f"the file is cut short or is not {encoding}. Save it again as UTF-8.") from error
        except LookupError as error:
            raise problem(path, f"there is no text encoding named {encoding!r}.") from error


@contextmanager
def _bytes(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise problem(path, f"this is a {'folder' if path.is_dir() else 'pipe or a device'}, not a file.")
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except FileNotFoundError as error:
        raise problem(path, "there is no such file.") from error
    except EOFError as error:
        raise problem(path, "the compressed file is cut short. Copy or download it again.") from error
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise problem(path, f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from error
