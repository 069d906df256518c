"""`hf_guard.jsonl`: one JSON object per finding."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from hf_guard.findings.finding import Finding

LOG_NAME = "hf_guard.jsonl"


def to_json(finding: Finding) -> str:
    # Messages are escaped already; `field` may hold a file name with a surrogate or a line separator.
    text = json.dumps(asdict(finding), ensure_ascii=False)
    return text if text.isprintable() else json.dumps(asdict(finding))


def append_to_log(folder: str | os.PathLike[str], findings: Iterable[Finding]) -> None:
    """Append in one write, so that lines from several processes never mix."""
    lines = "".join(to_json(finding) + "\n" for finding in findings).encode()
    if not lines:
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    with open(Path(folder, LOG_NAME), "ab+", buffering=0) as log:
        if log.seek(0, os.SEEK_END):
            log.seek(-1, os.SEEK_END)
            if log.read(1) != b"\n":  # a killed run left half a line
                lines = b"\n" + lines
        log.write(lines)
