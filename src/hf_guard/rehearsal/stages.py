"""The job's own code in miniature: steps, the longest rows, an evaluation, a save, a resume and the end."""

import gc
import inspect
import math
import os
import re
import traceback
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hf_guard.backends.arrival import all_arrive
from hf_guard.backends.choice import backend_for
from hf_guard.backends.ranks import Ranks
from hf_guard.common.library import is_library
from hf_guard.common.signals import tolerating
from hf_guard.common.wrappers import is_compiled
from hf_guard.config import GuardConfig
from hf_guard.findings import Finding, GuardError, plural
from hf_guard.rehearsal.codes import STAGE_FAILED
from hf_guard.rehearsal.reachable import is_users_file
from hf_guard.rehearsal.result import CannotRehearse, NotTried, Verdict, found, shortened
from hf_guard.rehearsal.rows import EVAL_BATCHES, quick_steps, read_lengths, rows_in_order, stored_lengths
from hf_guard.rehearsal.sandbox import isolate
from hf_guard.rehearsal.short_run import END, EVALUATION, SAVE, STEPS, ShortRun
from hf_guard.rehearsal.snapshot import Snapshot
from hf_guard.trainer import internals
from hf_guard.trainer.binding import bind, unbind
from hf_guard.trainer.callbacks import GuardCallback
from hf_guard.trainer.guard import guards_of

LONGEST, RESUME, OWN_CHECKPOINT = "longest rows", "resume", "own checkpoint"
ORDER = (STEPS, LONGEST, EVALUATION, SAVE, RESUME, OWN_CHECKPOINT, END)
_LONGEST_WHOLE_EVALUATION = 120
"""In seconds. A metric may need every row, so a short evaluation that fails is confirmed on the whole set."""
_PATIENCE_WITH_RANKS = 30
_MAY_PASS = ("step.zero-learning-rate", "step.constant-loss")
"""A sound job may begin so, under a delayed schedule or a sparse reward."""
_CONTEXT = r"^  (rows|inputs|given|module|setup|differ) +(.+)$"
"""Lines of the note that the guard adds to an error."""


class Stages:
    def __init__(
        self,
        trainer: Trainer,
        snapshot: Snapshot,
        ranks: Ranks,
        config: GuardConfig,
        folder: Path,
        output_dir: str,
        show: Callable[[str], None],
    ) -> None:
        self.trainer, self.snapshot, self.ranks, self.folder, self.show = trainer, snapshot, ranks, folder, show
        self.output_dir, self.backend = output_dir, backend_for(trainer.args, trainer.model)
        ignored = [*config.ignore, "step.disk-too-small"]  # it would look at the temporary folder
        self._config = replace(config, ignore=ignored, records_dir=str(folder / "records"))
        self._checks = [check for guard in guards_of(trainer) for check in guard.checks]
        self._wrapper, self.own_methods = trainer.model_wrapped, internals.users_methods(trainer)
        self.verdicts: dict[str, Verdict] = {}
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self.notes: list[str] = []
        self.lengths: dict[int, int] = {}
        self.chosen_rows: list[int] = []
        """Those of the main run. Without any, the job's sampler chooses."""
        self.eval_rows: int | None = EVAL_BATCHES * trainer.args.eval_batch_size * trainer.args.world_size
        self.main: ShortRun
        self.resumed: ShortRun | None = None
        self.checkpoint: str | None = None
        self.obstacle = "" if self.backend.replays else f"it is left out under {self.backend.name}"
        """Why there can be no further run, if there cannot."""
        self._runs, self._is_ready = 0, False

    def run(self, resume_from_checkpoint: str | bool | None, **train_options: Any) -> None:
        self._options = train_options
        self.lengths = {} if self.obstacle else stored_lengths(self.trainer.train_dataset)
        if "ordering" not in internals.overridden_methods(self.trainer):
            self.chosen_rows = quick_steps(self.lengths, self._rows_in_a_step())
        self._main_run()
        further: dict[str, Callable[[], str]] = {LONGEST: self._longest_rows, RESUME: self._resume}
        if resume_from_checkpoint:
            further[OWN_CHECKPOINT] = lambda: self._own_checkpoint(resume_from_checkpoint)
        for name, stage in further.items():
            try:
                if self.obstacle:
                    raise NotTried(self.obstacle)
                self.verdicts.setdefault(name, Verdict(name, "held", stage()))
            except NotTried as reason:
                self.verdicts[name] = Verdict(name, "not tried", str(reason))

    def _main_run(self) -> None:
        """It is run again without each stage that ends it, so that the others have their turn."""
        args, wanted = self.trainer.args, {EVALUATION, SAVE, END}
        if self.trainer.eval_dataset is None and args.eval_strategy == "no":
            wanted.remove(EVALUATION)
        while True:
            run = self.main = self._short_run(
                3, frozenset(wanted), eval_rows=self.eval_rows, compared=not self.obstacle
            )
            with rows_in_order(self.trainer, self.chosen_rows):
                ended = self._play(run)
            if EVALUATION in run.errors and self._whole_evaluation_is_affordable(run):
                self.eval_rows = None
                continue
            for stage, error in run.errors.items():
                self._fail(stage, error, run)
            if not ended or self.obstacle or run.stage not in wanted:
                break
            wanted.remove(run.stage)
        folder = self.trainer.args.output_dir
        is_whole = SAVE in run.reached and not (ended and run.stage == SAVE)
        self.checkpoint = get_last_checkpoint(folder) if is_whole else None
        if not (ended or run.has_begun):
            raise CannotRehearse("The job's train() never came to Trainer's own loop, so nothing was rehearsed.")
        stopped = "the steps failed" if ended and run.stage == STEPS else self.obstacle if ended else ""
        details = {
            STEPS: f"{plural(run.done, 'step')} of {run.max_steps:,}",
            EVALUATION: plural(run.eval_batches, "batch")
            + " with compute_metrics" * bool(self.trainer.compute_metrics),
            SAVE: Path(self.checkpoint or "").name,
            END: "with the best checkpoint" if args.load_best_model_at_end and self.checkpoint else "",
        }
        absent = {EVALUATION: self.trainer.eval_dataset is None, SAVE: args.save_strategy == "no"}
        for stage, detail in details.items():
            reason = f"this job has no {stage}" if absent.get(stage) else stopped or "the job's own code left it out"
            tried = stage in run.reached
            self.verdicts.setdefault(stage, Verdict(stage, *(("held", detail) if tried else ("not tried", reason))))
        self.obstacle = self.obstacle or stopped

    def eval_size(self) -> int | None:
        given = self.trainer.eval_dataset
        sets = list(given.values()) if isinstance(given, dict) else [given]
        return sum(map(len, sets)) if all(isinstance(each, Sized) for each in sets) else None

    def _whole_evaluation_is_affordable(self, run: ShortRun) -> bool:
        if self.eval_rows is None or self.obstacle or isinstance(run.errors[EVALUATION], GuardError):
            return False
        rows = self.eval_size() or 100 * self.eval_rows
        seconds = run.seconds[EVALUATION][0] * rows / self.eval_rows
        return rows > self.eval_rows and not self.ranks.any(seconds > _LONGEST_WHOLE_EVALUATION)

    def _longest_rows(self) -> str:
        """They come in the second step, when the optimizer's state takes its memory too."""
        self.show("looking for the longest rows")
        with tolerating(Exception):  # a row that cannot be read
            self.lengths = self.lengths or read_lengths(self.trainer.train_dataset)
        self.lengths = self.ranks.exchange(self.lengths)[0]
        rows = list(self.lengths)
        if not rows:
            raise NotTried("the training set is a stream, or has a row that cannot be read")
        longest = f"up to a length of {self.lengths[rows[-1]]:,}, among {plural(len(rows), 'row')}"
        if self.lengths[rows[0]] == self.lengths[rows[-1]]:
            return "all rows are as long as those of the steps"
        size, run = self._rows_in_a_step(), self._short_run(2)
        with rows_in_order(self.trainer, (rows[:size] if len(rows) >= 2 * size else []) + rows[::-1][:size]) as given:
            self._play(run, LONGEST)
        if not given and LONGEST not in self.verdicts:
            raise NotTried("the job has a loader or a batch sampler of its own")
        return longest

    def _rows_in_a_step(self) -> int:
        trainer = self.trainer
        return trainer.get_total_train_batch_size(trainer.args) // getattr(trainer, "num_generations", 1)

    def _resume(self) -> str:
        checkpoints = self.ranks.exchange(self.checkpoint)
        if not all(checkpoints):
            raise NotTried("not every rank sees the checkpoint" if any(checkpoints) else "no checkpoint was saved")
        if self.trainer.args.save_only_model:
            raise NotTried("with save_only_model, a checkpoint is not meant to be resumed")
        try:
            inspect.signature(self.trainer.train).bind_partial(resume_from_checkpoint=None)
        except TypeError:
            raise NotTried("the job's train() takes no resume_from_checkpoint") from None
        if self.main.done <= self.main.pause:
            raise NotTried("no step came after the checkpoint")
        run = self._short_run(1, compared=True, replay=self.main.trace)
        with rows_in_order(self.trainer, self.chosen_rows):
            self._play(run, RESUME, resume_from_checkpoint=self.checkpoint)
        self.resumed = None if run.errors else run
        return f"from step {run.first_step}, into the objects as they were before training"

    def _own_checkpoint(self, given: str | bool) -> str:
        """Through links, so that nothing that a resume writes or renames reaches the real folder."""
        last = get_last_checkpoint(self.output_dir) if given is True and os.path.isdir(self.output_dir) else given
        if last is True or not last:
            raise NotTried(f"{self.output_dir} has no checkpoint yet")
        run = self._short_run(1)
        source = Path(last).absolute()
        linked = Path(self.trainer.args.output_dir, source.name)
        for file in (each for each in source.rglob("*") if each.is_file()):
            (link := linked / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(file)
        with self.snapshot.watching():  # it may hold other values for frozen weights
            self._play(run, OWN_CHECKPOINT, resume_from_checkpoint=str(linked if source.is_dir() else source))
        return f"{last}, and one step"

    def ready_for_experiments(self) -> None:
        """Leaves the Trainer in the middle of training, with no guard."""
        if not self.obstacle and not self._is_ready and self._play(self._short_run(1)):
            self.obstacle = "the steps failed"
        if self.obstacle:
            raise NotTried(self.obstacle)
        self.release()

    def release(self) -> None:
        """DDP's hooks stay on the parameters for as long as anything refers to its wrapper."""
        unbind(self.trainer)
        if (wrapper := self.trainer.model_wrapped) is not self._wrapper:
            for module in wrapper.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    module._remove_autograd_hooks()
            self.trainer.model_wrapped = self.trainer.model

    def watching(self) -> AbstractContextManager[None]:
        """Library code writes to no frozen weight, callbacks apart."""
        trainer = self.trainer
        own_code = self.own_methods or not all(map(is_library, trainer.model.modules()))
        compiled = trainer.args.torch_compile or is_compiled(trainer.model)
        return self.snapshot.watching() if own_code and not compiled else nullcontext()

    def _short_run(self, steps: int, stages: frozenset[str] = frozenset(), **options: Any) -> ShortRun:
        if self._runs:
            self.release()
            self.snapshot.restore()
            gc.collect()
        self._runs += 1
        isolate(self.trainer, self.output_dir, self.folder / str(self._runs) / Path(self.output_dir).absolute().name)
        internals.forget_eval_loaders(self.trainer)
        return ShortRun(self.trainer, self.snapshot, self.show, steps, stages, **options)

    def _play(self, run: ShortRun, stage: str | None = None, **options: Any) -> bool:
        """Whether an error ended it on any rank. If `stage` is given, all its errors are that stage's.

        Only the main run is long enough for a warning about its steps.
        """
        guard: TrainerCallback = GuardCallback(self._config, self._checks)
        guard.quiet = True
        self.trainer.callback_handler.callbacks.append(guard)
        bind(self.trainer)
        with self.watching():
            error = run.play(**self._options, **options)
        guard.close()
        for finding in guard.findings:
            known = {(each.code, each.field, each.split) for each in self.findings}
            is_hasty = run is not self.main and finding.code.startswith("step.") and finding.action == "warned"
            if finding.code in _MAY_PASS and finding.action == "warned" and run.done < run.max_steps:
                guard.notes.append(finding.message.splitlines()[0])
            elif not is_hasty and (finding.code, finding.field, finding.split) not in known:
                self.findings.append(finding)
        self.unchecked += [what for what in guard.unchecked if what not in self.unchecked]
        if run is self.main:  # those of the other runs would be about rows that were chosen for them
            self.notes = guard.notes
        self._agree(run, error)
        for each in list(run.errors.values())[:1] if stage else ():
            if str(each) not in map(str, self.main.errors.values()):  # a callback that has failed before
                self._fail(str(stage), each, run)
        self._is_ready = error is None and END not in run.stages
        return error is not None

    def _agree(self, run: ShortRun, error: Exception | None) -> None:
        if self.ranks.size == 1 or self.ranks.lazy:
            return
        try:
            if not all_arrive(f"{self.folder.name}/{self._runs}", _PATIENCE_WITH_RANKS if error else math.inf):
                raise TimeoutError
            everyone = self.ranks.exchange(
                (error and run.stage, {stage: _Failure(e) for stage, e in run.errors.items()})
            )
            in_step = len({ended_in for ended_in, _ in everyone}) == 1
        except (TimeoutError, RuntimeError):
            everyone, in_step = [], False
        for _, errors in everyone:
            run.errors = {**errors, **run.errors}
        if not in_step:
            self.obstacle, self.ranks = "an error has put the ranks out of step", Ranks(self.ranks.rank)

    def _fail(self, stage: str, error: Exception, run: ShortRun) -> None:
        if stage in self.verdicts:
            return
        if isinstance(error, GuardError) and error.findings:
            self.findings += [each for each in error.findings if each.code not in {old.code for old in self.findings}]
            self.verdicts[stage] = Verdict(stage, "failed", f"stopped by {error.findings[0].code}")
            return
        text, line, context = (error if isinstance(error, _Failure) else _Failure(error)).parts
        cut = stage == EVALUATION and self.eval_rows is not None and (self.eval_size() or 1e9) > self.eval_rows
        rows = f"only the first {EVAL_BATCHES} batches were evaluated" if cut else None
        finding = found(STAGE_FAILED, f"The stage '{stage}' failed.", error=text, line=line, **context, cut=rows)
        if not any(text in each.message and line in each.message for each in self.findings):
            self.findings.append(replace(finding, field=stage, step=run.done + (stage == STEPS)))
        self.verdicts[stage] = Verdict(stage, "failed", shortened(text, 100))


class _Failure(Exception):
    """An error as its text, the user's own line and its context, which can be sent to another rank."""

    def __init__(self, error: BaseException | tuple[str, str, dict[str, str]]) -> None:
        self.parts = error if isinstance(error, tuple) else _described(error)
        super().__init__(self.parts)


def _described(error: BaseException) -> tuple[str, str, dict[str, str]]:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [each for each in frames if not str(each[0].f_globals.get("__name__")).startswith("hf_guard.")]
    own = [each for each in frames if is_users_file(each[0].f_code.co_filename)]
    places = traceback.StackSummary.extract(iter((own or frames)[-1:]))
    line = "".join(f"{place.filename}:{place.lineno}, in {place.name}: {place.line}" for place in places)
    known = dict(re.findall(_CONTEXT, "\n".join(getattr(error, "__notes__", ())), re.MULTILINE))
    return shortened(f"{type(error).__name__}: {' '.join(str(error).split())}", 600), line, known
