"""What the guards say, and where it is kept. Nothing here imports torch."""

from hf_guard.findings.codes import CODES, Code
from hf_guard.findings.finding import Action, Finding, GuardError
from hf_guard.findings.ledger import Ledger
from hf_guard.findings.log import LOG_NAME, append_to_log, to_json
from hf_guard.findings.text import describe, escape, listing, plural

__all__ = [
    "CODES",
    "LOG_NAME",
    "Action",
    "Code",
    "Finding",
    "GuardError",
    "Ledger",
    "append_to_log",
    "describe",
    "escape",
    "listing",
    "plural",
    "to_json",
]
