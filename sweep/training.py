"""The training sweep: for every model, a guarded run is the stock run, a resume is the unbroken run, and accumulated
micro-batches give the gradient of the whole batch."""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import dataclass, field

import torch
from transformers import Trainer, TrainerCallback

from hf_guard import GuardedTrainer, GuardError
from sweep import runner
from sweep.zoo import Architecture, CannotBuild
from testbed import same_weights, weights

_ROWS = 8
_SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-3}
_SAME_SCALE = (0.75, 1.33)
"""A wrong scale is a factor of 2. Batch statistics, routing and per-batch means move the gradient by less."""


@dataclass
class Verdict:
    resumes: dict[str, bool] = field(default_factory=dict)
    """By Trainer. Empty where the stock Trainer cannot save the model."""
    scale: dict[str, float] = field(default_factory=dict)
    """By Trainer: the loss of two accumulated micro-batches over the mean of their own losses."""
    repeatable: bool = True
    untouched: bool = True
    findings: list[str] = field(default_factory=list)
    on_resume: list[str] = field(default_factory=list)


def _trainer(kind, architecture, folder, seed=0, **args):
    arguments = runner.training_arguments(folder, **args)
    return kind(model=architecture.build(seed), args=arguments, train_dataset=architecture.rows(_ROWS))


def _finish(kind, architecture, folder, checkpoint=None, seed=0):
    trainer = _trainer(kind, architecture, folder, seed, **_SAVING)
    try:
        trainer.train(resume_from_checkpoint=checkpoint)
    except Exception as error:
        if checkpoint is None and not isinstance(error, GuardError):
            raise
        return None, getattr(trainer, "findings", [])
    return weights(trainer.model), getattr(trainer, "findings", [])


class _OwnLosses(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.losses = []
        model.register_forward_hook(lambda _, args, output: self.losses.append(float(output["loss"].detach().mean())))


def _scale(kind, architecture, folder):
    """Two micro-batches of equal size: the step's loss should be their mean, as taken without accumulation."""
    alone = _trainer(Trainer, architecture, folder, max_steps=2, learning_rate=0.0)
    alone.add_callback(own := _OwnLosses())
    alone.train()
    together = _trainer(kind, architecture, folder, max_steps=1, gradient_accumulation_steps=2)
    return together.train().training_loss / (sum(own.losses) / 2)


def examine(architecture: Architecture) -> Verdict:
    verdict = Verdict()
    with tempfile.TemporaryDirectory() as folder:
        try:
            whole, _ = _finish(Trainer, architecture, f"{folder}/stock")
        except Exception as error:
            raise CannotBuild(f"the stock Trainer cannot train and save it: {error!r:.150}") from error
        if not all(torch.isfinite(each).all() for each in whole.values() if each.requires_grad or each.isnan().any()):
            raise CannotBuild("it diverges on the stock Trainer")
        guarded, findings = _finish(GuardedTrainer, architecture, f"{folder}/guarded")
        verdict.findings = [f"{finding.code}: {finding.message:.150}" for finding in findings]
        verdict.untouched = guarded is not None and same_weights(guarded, whole)
        if not verdict.untouched:
            verdict.repeatable = same_weights(_finish(Trainer, architecture, f"{folder}/again")[0], whole)
        for name, kind in (("stock", Trainer), ("guarded", GuardedTrainer)):
            resumed, findings = _finish(kind, architecture, f"{folder}/resumed", f"{folder}/{name}/checkpoint-2")
            verdict.resumes[name] = resumed is not None and same_weights(resumed, whole)
            verdict.on_resume = [finding.code for finding in findings]
            verdict.scale[name] = _scale(kind, architecture, f"{folder}/scale")
    return verdict


def _right_scale(verdict, name):
    return _SAME_SCALE[0] < verdict.scale[name] < _SAME_SCALE[1]


def shortfalls(outcomes):
    for outcome in outcomes:
        verdict = outcome.value
        if outcome.error:
            yield f"error        {outcome.architecture}: {outcome.error}"
        if verdict is None:
            continue
        yield from (f"finding      {outcome.architecture}: {finding}" for finding in verdict.findings)
        if verdict.repeatable and not verdict.untouched:
            yield f"changed      {outcome.architecture}"
        if verdict.repeatable and not verdict.resumes["guarded"]:
            yield f"resume       {outcome.architecture}: {', '.join(verdict.on_resume) or 'differs, with no finding'}"
        if not _right_scale(verdict, "guarded"):
            yield f"scale        {outcome.architecture}: {verdict.scale}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep.training", description=__doc__)
    runner.add_arguments(parser)
    options = parser.parse_args(arguments)
    outcomes = runner.run_each(examine, runner.select(options), options.jobs, options.time_limit)
    outcomes = sorted(outcomes, key=lambda outcome: str(outcome.architecture))
    verdicts = [outcome.value for outcome in outcomes if outcome.value]
    for outcome in outcomes:
        if outcome.unbuilt:
            print(f"not built    {outcome.architecture}: {outcome.unbuilt}")
        elif outcome.value and not outcome.value.repeatable:
            print(f"not repeatable on the stock Trainer either  {outcome.architecture}")
    print(*(missed := list(shortfalls(outcomes))), sep="\n")
    print(f"\narchitectures   {len(verdicts)} of {len(outcomes)}")
    print(f"same as stock   {sum(verdict.untouched for verdict in verdicts)}")
    for name in ("stock", "guarded"):
        resumed = sum(verdict.resumes[name] for verdict in verdicts)
        scaled = sum(_right_scale(verdict, name) for verdict in verdicts)
        print(f"{name:<15} {resumed} resume bit for bit, {scaled} have the right scale under accumulation")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
