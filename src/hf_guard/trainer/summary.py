"""Writes the summary at each save and at the end of a call, and prints the closing line."""

import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import Trainer

from hf_guard.common.signals import pass_on_if_from_signal, tolerating
from hf_guard.findings import LOG_NAME, GuardError, escape, listing, plural
from hf_guard.findings.reading import read_log
from hf_guard.findings.text import first_line
from hf_guard.runtime.metrics import metric_curves, metrics_in
from hf_guard.runtime.provenance import about_checks, about_run, about_training
from hf_guard.runtime.recorder import Recorder
from hf_guard.runtime.series import Series
from hf_guard.runtime.session import Session
from hf_guard.runtime.summary import SUMMARY_NAME, Summary, UnreadableSummary, read_summary, write_summary
from hf_guard.runtime.verdict import facts
from hf_guard.trainer.guard import guards_of
from hf_guard.trainer.part import Method, Part

_POINTS_OF_AN_ABANDONED_CURVE = 64


class Summaries(Part):
    def __init__(self, trainer: Trainer, session: Session, parts: Sequence[Part]) -> None:
        super().__init__(trainer, session)
        self._parts = parts

    def open(self) -> None:
        self._guards, self._reporter = guards_of(self.trainer), self.session.reporter
        self._reporter.quiet = any(guard.quiet for guard in self._guards)
        self._recorder = Recorder(self.session)
        self.session.observe(self._recorder)
        self._kind: str | None = None
        """`train`, `evaluate` or `predict`. None while the call is only a save."""
        self._before: Summary | None = None
        """What this call adds to."""
        self._own = Summary()
        self._resumes = False
        self._first_step: int | None = None
        self._rollbacks = self._abandoned_rows = 0

    def around_train(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        self._resumes = bool(args[0] if args else kwargs.get("resume_from_checkpoint"))
        return self._watched("train", proceed, *args, **kwargs)

    def around_evaluate(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        if self._kind:
            return proceed(*args, **kwargs)
        metrics = self._watched("evaluate", proceed, *args, **kwargs)
        self._own.later_metrics = metrics_in(metrics) if isinstance(metrics, Mapping) else {}
        return metrics

    def around_predict(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs) if self._kind else self._watched("predict", proceed, *args, **kwargs)

    def around_evaluation_loop(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        output = self.around_predict(proceed, *args, **kwargs)
        if self.active and self._kind != "train" and self.session.ranks.size > 1:
            self._recorder.hear(self.session.ranks.to_first(self._recorder.share()))
        return output

    def after_train_begin(self) -> None:
        self._kind, step = "train", self.run.step
        if self._first_step is not None and self.run.rollbacks:
            self._roll_back(step)
        else:
            self._begin(step)
        self._rollbacks = len(self.run.rollbacks)
        if self._writes and any(Path(self._reporter.folder, name).exists() for name in (SUMMARY_NAME, LOG_NAME)):
            self._write("running")  # or an earlier run's records would pass for this one's

    def around_save_checkpoint(self, proceed: Method, *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        if self._before is not None and self.run.in_train and self._writes:
            if self._recorder.sealing:
                self._recorder.sealing = False
                self._recorder.mark("saved")
                now = self._before + self._this_call()
                counts = {name: getattr(now, name) for name in ("step", "steps_checked", "skipped_steps")}
                checkpoint = {**counts, "train_rows": now.rows_checked.get("train", 0)}
                self._own += Summary(checkpoints=[checkpoint], checkpoints_sealed=1)
            if any(Path(self._reporter.folder).glob("*")):  # a subclass may have saved nothing, or elsewhere
                self._write("running")
        return result

    def close(self) -> None:
        guard, reporter, status = self._guards[0], self._reporter, self._own.status
        if self._kind == "train":
            guard.trained_in, guard.later_metrics = reporter.folder, {}
        if not self._kind or not self._writes:
            return
        if self._kind == "train":
            # A pre-empted job comes back, and many scripts refuse a folder that holds something but no checkpoint.
            if status != "interrupted" or any(Path(reporter.folder).glob("*")):
                self._print(self._write(status or "finished"))
        elif reporter.new or (self._kind == "evaluate" and status == "failed"):
            self._print(self._write(status))
        elif guard.trained_in == reporter.folder and not self._own.later_metrics.items() <= guard.later_metrics.items():
            guard.later_metrics.update(self._own.later_metrics)
            if Path(reporter.folder, SUMMARY_NAME).is_file():
                self._write("")

    @property
    def _writes(self) -> bool:
        return self.session.ranks.rank == 0 and not self._reporter.quiet

    def _begin(self, step: int) -> None:
        self._first_step = step
        self._recorder.rewind(-1)  # what a first try with too large a batch has left
        if not self._writes:
            return
        source, here = self._recorder.resumed_from, Path(self._reporter.folder)
        if not step:
            self._before = self._fresh()
        elif source and source.parent.resolve() != here.resolve() and (beside := self._stored(source.parent)):
            self._before = replace(beside.rewound(step), earlier_findings=self._fresh().earlier_findings)
        else:
            self._before = (self._stored(here) or self._fresh()).rewound(step)
        self._own += about_training(self.run)
        if step:
            self._recorder.mark("resumed")

    def _roll_back(self, step: int) -> None:
        """The curves and the counts go on as those of one run. The abandoned losses are kept apart, to be drawn."""
        if self._before is not None and self._first_step is not None:
            losses = (self._before + self._recorder.summary()).series.get("loss", Series()).points
            lost = [[point.step, float(f"{point.high:.6g}")] for point in losses if point.step >= step]
            thinned = lost[:-1][:: 1 + len(lost) // _POINTS_OF_AN_ABANDONED_CURVE] + lost[-1:]
            if len(self.run.rollbacks) > self._rollbacks:  # or else the run has gone back only to stop
                self._own.rollbacks.append({**self.run.rollbacks[-1]._asdict(), "loss": thinned})
            self._own.checkpoints = [each for each in self._own.checkpoints if each["step"] <= step]
            self._own.checkpoints_sealed = len(self._own.checkpoints)
            if step < self._first_step:
                self._first_step = step
                self._before = replace(self._before.rewound(step), rollbacks=self._before.rollbacks)
            earlier = self._before.rows_checked.get("train", 0)
            rows = self._own.checkpoints[-1]["train_rows"] - earlier if self._own.checkpoints else 0
            self._abandoned_rows = self.run.rows_checked["train"] * self.session.ranks.size - rows
        self._recorder.rewind(step)

    def _watched(self, kind: str, proceed: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._kind = kind
        try:
            return proceed(*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception) or type(error).__name__ == "TrialPruned":
                self._own.status = "interrupted"
            else:
                self._own.status = "stopped" if isinstance(error, GuardError) else "failed"
                self._own.error = f"{type(error).__name__}: {first_line(error, 300)}".removesuffix(": ")
            raise

    def _this_call(self) -> Summary:
        summary = self._own + self._recorder.summary()
        summary.error, summary.error_context = self._own.error, self.run.error_context if self._own.error else ""
        summary.checks = {**{type(each).__name__: "ran" for each in self._parts if each.codes}, **summary.checks}
        if self._abandoned_rows:
            summary.rows_checked["train"] = max(0, summary.rows_checked["train"] - self._abandoned_rows)
        if self._first_step is not None:
            summary.step, summary.max_steps = int(self.run.state.global_step), int(self.run.state.max_steps)
            summary.steps_checked = max(0, summary.step - self._first_step)
        return summary

    def _write(self, status: str) -> Summary:
        """An empty `status` leaves that of the training."""
        reporter, call, before = self._reporter, self._this_call(), self._before
        if before is None:
            adds = self._kind != "train" or self._resumes
            before = (self._stored(Path(reporter.folder)) if adds else None) or self._fresh()
        if self._kind != "train" and before.first_batch:
            call.first_batch, call.samples = {}, []
        call.status = status or ("" if before.max_steps else "finished")
        call.updated, call.ranks = datetime.now().astimezone().isoformat(timespec="seconds"), self.session.ranks.size
        total = before + about_run(self.run) + about_checks([*self.session.given_checks, *self._parts]) + call
        logged = Counter(self._logged_codes()[total.earlier_findings :])
        total.findings = dict(logged | reporter.new | Counter(reporter.counts.keys()))
        if self._first_step is not None:
            total.metrics, curves = metric_curves(self.run.state.log_history)
            total.series.update(curves)
            total.best_checkpoint = Path(self.run.state.best_model_checkpoint or "").name
        try:
            reporter.complain_of_private_folder(write_summary(reporter.folder, total, reporter.private))
        except (OSError, ValueError, TypeError) as error:
            pass_on_if_from_signal(error)
            reporter.complain(f"write {SUMMARY_NAME}", error)
        return total

    def _print(self, summary: Summary) -> None:
        folder, count = self._reporter.folder, sum(summary.findings.values())
        found = f"{plural(count, 'finding')} ({listing(summary.findings, 3)})" if count else "no findings"
        notes = f", {plural(len(summary.notes), 'note')}" if summary.notes else ""
        ends = {"failed": " before the error", "stopped": " before the stop", "interrupted": " before the interruption"}
        sentences = [f"hf_guard {summary.work_done()}{ends.get(self._own.status, '')}: {found}{notes}."]
        sentences += facts(summary, Path(folder), brief=True) if self._kind == "train" and not self._own.status else []
        lines = [f"hf_guard could not check {what}. {fix}" for what, fix in self.run.to_check.items()]
        lines.append(f"{' '.join(sentences)} See: hf-guard report {shlex.quote(folder)}")
        with tolerating(OSError, ValueError, AttributeError):  # the stream is closed, or there is none
            tqdm.write("\n".join(map(escape, lines)), file=sys.stderr)

    def _stored(self, folder: Path) -> Summary | None:
        with tolerating(OSError, UnreadableSummary):
            return read_summary(folder, self._reporter.private)
        return None

    def _fresh(self) -> Summary:
        """The log is only ever added to, so it may start with the findings of other runs."""
        own = sum(guard.ledger.of_this_run for guard in self._guards)
        return Summary(earlier_findings=max(0, len(self._logged_codes()) - own))

    def _logged_codes(self) -> list[str]:
        with tolerating(OSError):
            return [each.code for each in read_log(Path(self._reporter.folder, LOG_NAME), joined=False).findings]
        return []
