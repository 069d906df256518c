"""Tries each law in turn."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers.utils import logging as transformers_logging

from hf_guard.api import HostBatch, Run
from hf_guard.common.signals import tolerating
from hf_guard.config import GuardConfig, strict
from hf_guard.findings import Code, Finding
from hf_guard.rehearsal import codes
from hf_guard.rehearsal.bench import Bench
from hf_guard.rehearsal.laws import generation, gradients, independence, learning, reloading, resuming
from hf_guard.rehearsal.result import NotTried, Rehearsal, Status, Undecided, Verdict, shortened
from hf_guard.rehearsal.stages import Stages
from hf_guard.rehearsal.tokens import main_input
from hf_guard.runtime.samples import samples, shapes

Law = Callable[[Bench], str | Finding]

LAWS: dict[str, tuple[Law, Code]] = {
    "padding": (independence.padding, codes.PADDING_MATTERS),
    "other rows": (independence.other_rows, codes.ROWS_INTERACT),
    "same twice": (independence.same_twice, codes.NOT_REPEATABLE),
    "later tokens": (independence.later_tokens, codes.SEES_LATER_TOKENS),
    "packed documents": (independence.packed_documents, codes.DOCUMENTS_INTERACT),
    "accumulation": (gradients.accumulation, codes.ACCUMULATION_DIFFERS),
    "checkpointing": (gradients.checkpointing, codes.CHECKPOINTING_DIFFERS),
    "next step": (resuming.next_step, codes.NEXT_STEP_DIFFERS),
    "learning": (learning.learning, codes.CANNOT_LEARN),
    "generation": (generation.generation, codes.WRONG_ANSWER),
    "reload": (reloading.reload, codes.RELOAD_DIFFERS),
}
"""In the order in which they run. The last three change the weights."""


def experiment(stages: Stages, config: GuardConfig, result: Rehearsal) -> None:
    try:
        stages.ready_for_experiments()
    except NotTried as reason:
        result.experiments = [Verdict(name, "not tried", str(reason)) for name in LAWS]
        return
    with ExitStack() as stack:
        stack.enter_context(stages.watching())
        stack.enter_context(warnings.catch_warnings())  # they would be about batches that the job never has
        warnings.simplefilter("ignore")
        stack.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        transformers_logging.set_verbosity(transformers_logging.CRITICAL)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        bench = Bench(stages)
        with tolerating(Exception):  # the first experiment says why there is no batch
            result.sample = _sample(bench)
        for name, (law, code) in LAWS.items():
            stages.show(name)
            own = _tried(law, bench) if config.checks(code.name) else ("not tried", f"{code.name} is ignored", None)
            everyone = stages.ranks.exchange(own)
            status, detail, finding = everyone[0] if len({each[0] for each in everyone}) == 1 else _DISAGREED
            result.experiments.append(Verdict(name, status, detail))
            result.findings += [finding] if finding else []


_DISAGREED: tuple[Status, str, None] = ("undecided", "the ranks came to different results", None)


def _tried(law: Law, bench: Bench) -> tuple[Status, str, Finding | None]:
    try:
        outcome = law(bench)
    except (NotTried, Undecided) as reason:
        return "undecided" if isinstance(reason, Undecided) else "not tried", str(reason), None
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if strict() and all(frame.f_globals["__name__"].startswith("hf_guard.") for frame in frames):
            raise
        return "not tried", shortened(f"it raised {type(error).__name__}: {' '.join(str(error).split())}", 160), None
    return ("failed", outcome.code, outcome) if isinstance(outcome, Finding) else ("held", outcome, None)


def _sample(bench: Bench) -> dict[str, object]:
    fields = {name: each.cpu() for name, each in main_input(bench).fields.items() if isinstance(each, Tensor)}
    batch = HostBatch(fields, bench.rows)
    rows = samples(Run(GuardConfig(), bench.model, processing_class=bench.tokenizer), batch, 1)
    return rows[0] if rows else {"shapes": ", ".join(f"{name} {shape}" for name, shape in shapes(batch).items())}
