"""One entry of the code table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Code:
    name: str
    meaning: str
    """What was seen, and what the stock Trainer makes of it."""
    response: str
    """What the guard does, and where the callback and `GuardedTrainer` differ."""
    fix: str

    @property
    def sections(self) -> dict[str, str]:
        """The entry as `hf-guard explain` and the docs show it."""
        return {"What happened": self.meaning, "What the guard does": self.response, "Fix": self.fix}


def check_failed(family: str) -> Code:
    return Code(
        f"{family}.check-failed",
        f"A check of the {family} guard raised an error of its own. That is a bug in hf_guard, not in your run.",
        "Warns, switches that check off, and lets the run go on.",
        "Report it with the traceback, which `HF_GUARD=strict` shows.",
    )
