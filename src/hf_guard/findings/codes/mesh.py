"""The `mesh.*` codes."""

from hf_guard.findings.codes.entry import Code, check_failed

CODES: tuple[Code, ...] = (check_failed("mesh"),)
