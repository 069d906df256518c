"""An error is found in the stage in which the job would meet it, and the other stages still run."""

import copy
import os
import re

import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from hf_guard import CannotRehearse, rehearse
from tests.rehearsal.parts import Classifier, codes_of, job, message, pad, ragged_rows, rehearsed
from tests.testbed import run_on_ranks, same_weights, tiny_bert, weights

FAILED = "step.rehearsal-failed"


def statuses(rehearsal):
    return {verdict.name: verdict.status for verdict in rehearsal.stages if verdict.status != "held"}


def forgets_argmax(prediction):
    return {"accuracy": (prediction.predictions == prediction.label_ids).mean()}


def of_many_lengths():
    return Dataset.from_list([{"input_ids": [5 + row % 90] * (20 + row), "labels": row % 3} for row in range(100)])


def failing_at(event):
    def fail(self, args, state, control, **_):
        if state.is_world_process_zero:
            raise OSError("the bucket does not exist")

    return type("Upload", (TrainerCallback,), {event: fail})()


def test_a_metric_that_crashes_is_shown_with_its_line(tmp_path):
    rehearsal = rehearsed(tmp_path, compute_metrics=forgets_argmax)

    assert statuses(rehearsal) == {"evaluation": "failed"}
    assert re.search(r"ValueError: .*\n.*test_stages.py:\d+, in forgets_argmax: return", message(rehearsal, FAILED))
    assert "given  predictions: float32[16, 3], label_ids: int64[16]" in message(rehearsal, FAILED)
    assert rehearsal["reload"].status == "held"
    with pytest.raises(ValueError, match="broadcast"):
        job(tmp_path, compute_metrics=forgets_argmax).evaluate()


def test_a_metric_that_needs_every_row_gets_them(tmp_path):
    references = [row["labels"] for row in ragged_rows()]
    rehearsal = rehearsed(tmp_path, compute_metrics=lambda p: {"right": (p.predictions.argmax(1) == references).mean()})
    assert (rehearsal.findings, rehearsal["evaluation"].detail) == ([], "4 batches with compute_metrics")


@pytest.mark.parametrize(("count", "evaluated"), [(40, 12), (41, 9)])
def test_the_last_batch_of_the_evaluation_is_as_full_as_the_real_one(tmp_path, count, evaluated):
    def metrics(prediction):
        (tmp_path / f"{len(prediction.label_ids)} rows").touch()
        return {}

    rehearsed(tmp_path / "run", eval_dataset=ragged_rows(count), compute_metrics=metrics)
    assert [file.name for file in tmp_path.glob("* rows")] == [f"{evaluated} rows"]


@pytest.mark.parametrize(("event", "stage"), [("on_save", "save"), ("on_train_end", "end of training")])
def test_a_callback_that_fails_late(tmp_path, event, stage):
    rehearsal = rehearsed(tmp_path, callbacks=[failing_at(event)])
    assert statuses(rehearsal) == {stage: "failed"}
    assert "OSError: the bucket does not exist" in message(rehearsal, FAILED)


def test_the_longest_row_is_run(tmp_path):
    def pool(model, hidden, mask):
        return hidden[:, 0] + hidden.new_zeros(20, 16)[hidden.shape[1]]

    rows = ragged_rows(200)
    rows[123]["input_ids"] *= 4
    rehearsal = rehearsed(tmp_path, Classifier(pool=pool), rows, eval_dataset=rows[:4])
    assert statuses(rehearsal) == {"longest rows": "failed"}
    assert "index 36 is out of bounds" in message(rehearsal, FAILED)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_only_the_timed_step_and_the_longest_rows_are_long(tmp_path, strategy):
    class Timed(Trainer):
        widths = []  # of the class, which a rehearsal does not put back

        def training_step(self, model, inputs, *args):
            self.widths.append(inputs["input_ids"].shape[1])
            return super().training_step(model, inputs, *args)

    args = {"save_strategy": strategy, "eval_strategy": strategy, "per_device_train_batch_size": 4}
    rehearsal = rehearsed(tmp_path, None, of_many_lengths(), base=Timed, eval_dataset=ragged_rows(), args=args)

    steps, longest, resumed = Timed.widths[:3], Timed.widths[3:5], Timed.widths[5:]
    assert steps[1] == 101 and max(steps[0], steps[2]) < 40
    assert (longest, resumed) == ([23, 119], steps[2:])
    assert (rehearsal.findings, rehearsal.notes, rehearsal["next step"].status) == ([], [], "held")


def test_train_may_go_on_with_fewer_rows(tmp_path):
    class Filtering(Trainer):
        def train(self, **options):
            self.train_dataset = self.train_dataset.select(range(30))
            return super().train(**options)

    rehearsal = rehearsed(tmp_path, None, of_many_lengths(), base=Filtering, eval_dataset=ragged_rows())
    assert (rehearsal.findings, rehearsal["steps"].status, rehearsal["next step"].status) == ([], "held", "held")


def test_a_resume_that_crashes(tmp_path):
    class Restoring(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            return checkpoint and torch.load(os.path.join(checkpoint, "moments.pt"))

    assert statuses(rehearsed(tmp_path, base=Restoring)) == {"resume": "failed"}


def test_only_what_the_job_does_is_rehearsed(tmp_path):
    args = {"save_strategy": "no", "eval_strategy": "no"}
    rehearsal = rehearsed(tmp_path, args=args, eval_dataset=None, callbacks=[failing_at("on_save")])
    assert rehearsal.findings == []
    assert statuses(rehearsal) == dict.fromkeys(["evaluation", "save", "resume"], "not tried")


def test_the_ordinary_checks_are_on_and_name_the_row(tmp_path):
    rows = ragged_rows(4)
    rows[2]["input_ids"][0] = 5000
    rehearsal = rehearsed(tmp_path, tiny_bert(), rows)
    assert [(each.code, each.rows) for each in rehearsal.findings] == [("batch.id-out-of-range", (2,))]
    assert rehearsal["padding"].detail == "the steps failed"


def test_the_notes_of_a_real_run_are_shown(tmp_path):
    assert rehearsed(tmp_path, eval_dataset=ragged_rows(seed=1)).notes == []
    assert "Note: dataloader_drop_last leaves 2 of the 18 rows" in str(
        rehearsed(tmp_path, eval_dataset=ragged_rows(18, seed=1), args={"dataloader_drop_last": True})
    )


def test_train_gets_its_own_arguments_and_may_copy_the_trainer(tmp_path):
    class Staged(Trainer):
        def train(self, stage):
            return super().train()

        def log(self, *args):
            copy.deepcopy(self)

    rehearsal = rehearse(job(tmp_path, base=Staged), stage=1)
    assert (rehearsal.findings, statuses(rehearsal)) == ([], {"resume": "not tried"})


def test_a_loop_that_cannot_be_cut_short_is_refused(tmp_path):
    class Endless(Trainer):
        def train(self):
            self.create_optimizer()
            for _ in range(1000):
                self.model(**self._prepare_inputs(pad(ragged_rows())))["loss"].backward()
                self.optimizer.step()
            pytest.fail("The whole job ran.")

    trainer = job(tmp_path, base=Endless)
    with pytest.raises(CannotRehearse, match="a loop of its own"):
        rehearse(trainer)
    assert same_weights(trainer.model, Classifier())


def test_a_schedule_that_begins_late_is_only_noted(tmp_path):
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 10))
    rehearsal = rehearsed(tmp_path, model, optimizers=(optimizer, schedule))
    assert rehearsal.findings == [] and "Note: The learning rate has been 0" in str(rehearsal)


def test_the_figures_are_those_of_the_real_job(tmp_path):
    args = {"max_steps": -1, "num_train_epochs": 3, "save_total_limit": 2}
    trainer = job(tmp_path, args={**args, "save_strategy": "epoch", "eval_strategy": "epoch"})
    rehearsal = rehearse(trainer)
    trainer.train()

    kept = sorted(tmp_path.glob("checkpoint-*"))
    size = sum(file.stat().st_size for file in kept[0].iterdir()) / 1024
    assert rehearsal.figures["time"].endswith(f"for {trainer.state.global_step} steps, 3 evaluations, 3 saves")
    each, both = re.fullmatch(r"(.*) KiB each; (.*) KiB for 2 kept", rehearsal.figures["checkpoints"]).groups()
    assert (float(each), float(both)) == pytest.approx((size, len(kept) * size), rel=0.1)
    assert "  input        39 9 43 5 73\n  padding      0 × 3\n  label        0\n" in str(rehearsal)


def _on_a_rank(folder):
    short = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "gradient_accumulation_steps": 2}
    plain = job(folder / "plain", args=short)
    plain.train()
    trainer = job(folder / "rehearsed", args=short)
    sound = rehearse(trainer)
    trainer.train()
    quick = rehearsed(folder, None, of_many_lengths(), eval_dataset=ragged_rows())
    assert (quick.findings, quick["next step"].status) == ([], "held"), str(quick)
    faulty = [
        rehearsed(folder, Classifier(pool=lambda _, hidden, mask: hidden.mean(1))),
        rehearsed(folder, compute_metrics=forgets_argmax),
        rehearsed(folder, callbacks=[failing_at("on_save")]),
    ]
    return sound, faulty, weights(plain.model), weights(trainer.model)


@pytest.mark.sharded
def test_two_ranks_rehearse_together(tmp_path):
    for sound, (pooling, metric, upload), plain, after in run_on_ranks(_on_a_rank, tmp_path):
        assert (sound.findings, statuses(sound)) == ([], {}), str(sound)
        assert {sound[name].status for name in ("padding", "accumulation", "next step", "learning", "reload")} == {
            "held"
        }
        assert same_weights(plain, after)
        assert codes_of(pooling) == ["batch.padding-has-effect"]
        assert (statuses(metric), statuses(upload)) == ({"evaluation": "failed"}, {"save": "failed"})
