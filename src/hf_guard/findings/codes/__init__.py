"""The table of finding codes. A code that was released keeps its name for ever."""

from hf_guard.findings.codes import batch, mesh, resume, step
from hf_guard.findings.codes.entry import Code

CODES: dict[str, Code] = {code.name: code for family in (batch, step, resume, mesh) for code in family.CODES}

__all__ = ["CODES", "Code"]
