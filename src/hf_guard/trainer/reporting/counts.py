"""The counts of findings and skipped steps, only where there are any."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_guard.findings import LOG_NAME, escape, plural
from hf_guard.trainer.announce import say
from hf_guard.trainer.part import Part


class Counts(Part):
    def around_log(self, proceed: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _is_about_training(logs):
            logs.update(self._counts())
        return proceed(logs, *args, **kwargs)

    def on_log(self, logs: dict[str, Any] | None) -> None:
        """Trainer has stored the entry by now, and shown it to the callbacks that come before this one."""
        if self.run.trainer is None and logs and _is_about_training(logs) and (counts := self._counts()):
            self.run.state.log_history[-1].update(counts)
            logs.update(counts)

    def on_train_end(self) -> None:
        run = self.run
        run.agreement.settle()
        if run.ledger.counts and run.ranks.rank == 0:
            kinds = ", ".join(f"{code} ({count:,})" for code, count in run.ledger.counts.most_common())
            skipped = f", {plural(run.skipped_steps, 'step')} skipped" if run.skipped_steps else ""
            total = plural(run.ledger.counts.total(), "finding")
            say(f"hf_guard: {total}{skipped}: {kinds}. See {escape(Path(run.args.output_dir, LOG_NAME))}.")

    def _counts(self) -> dict[str, int]:
        run = self.run
        counts = {"hf_guard_findings": run.ledger.counts.total(), "hf_guard_skipped_steps": run.skipped_steps}
        return {name: count for name, count in counts.items() if count}


def _is_about_training(logs: dict[str, Any]) -> bool:
    return "loss" in logs or "train_runtime" in logs
