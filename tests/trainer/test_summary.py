import json
import logging
import warnings

import pytest
from transformers import TrainerCallback

from hf_guard import Check, GuardCallback, GuardConfig, GuardError
from hf_guard.runtime.summary import SUMMARY_NAME
from tests.testbed import VOCAB, class_rows, findings, make_trainer, run_on_ranks
from tests.trainer.test_rollback import ARGS, Jolt, LeavesOut, trained
from tests.trainer.test_rollback import SAVING as ROLLBACK_SAVING

SAVING = {"save_strategy": "steps", "save_steps": 2}


def stored(folder):
    return json.loads((folder / SUMMARY_NAME).read_text())


def steps(summary, name):
    return [point[0] for point in summary["series"][name]["points"]]


class At(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.act()


def test_a_healthy_run_says_what_it_checked_without_a_warning(entry, tmp_path, capfd, caplog):
    make_trainer("stock", tmp_path / "stock").train()
    assert not list((tmp_path / "stock").iterdir())
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING):
        make_trainer(entry, tmp_path, args=SAVING).train()
    assert not caught and not caplog.records
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "hf_guard" in line)
    assert line.startswith("hf_guard checked 8 steps and 32 train rows, and sealed 4 checkpoints: no findings")
    summary = stored(tmp_path)
    assert (summary["format"], summary["status"], summary["rows_checked"]) == (2, "finished", {"train": 32})
    assert {"ran", "not applicable"} <= set(summary["checks"].values()) and "transformers" in summary["versions"]
    assert steps(summary, "loss") == steps(summary, "grad_norm") == list(range(1, 9))
    assert steps(summary, "saved") == [2, 4, 6, 8]
    assert [file.name for file in tmp_path.rglob("*summary*")] == [SUMMARY_NAME]


def test_a_survey_that_the_end_of_the_run_cut_short_does_not_count_as_checked(tmp_path, command):
    rows = class_rows(64)
    make_trainer("callback", tmp_path / "whole", rows=rows).train()
    with pytest.raises(ZeroDivisionError):
        make_trainer("callback", tmp_path / "cut", rows=rows, args=SAVING, callbacks=[At(3, lambda: 1 / 0)]).train()
    for folder, state in (("whole", "retired"), ("cut", "unfinished")):
        assert stored(tmp_path / folder)["checks"]["MostlyPadding"] == state
        assert ("had not seen enough rows" in command("report", tmp_path / folder)[1]) == (folder == "cut")


def test_what_was_not_checked_is_printed_only_with_a_way_to_mend_it(tmp_path, capfd, command):
    class Limited(Check):
        def on_train_begin(self):
            self.run.cannot_check("colours (not on this device)")
            self.run.cannot_check("words (there is no tokenizer)", fix="Pass processing_class.")

    make_trainer("stock", tmp_path, callbacks=[GuardCallback(checks=[Limited], ignore="step.*")]).train()
    printed = capfd.readouterr().err
    assert printed.count("could not check") == 1 and "(there is no tokenizer). Pass processing_class." in printed
    shown = command("report", tmp_path)[1]
    assert "Not checked: colours" in shown and "Not checked: step.* (ignored)" in shown


def test_a_clean_evaluation_is_silent_and_adds_its_metrics_once(entry, tmp_path, capfd):
    rows = class_rows()
    rows[7]["input_ids"][3] = VOCAB
    trainer = make_trainer(entry, tmp_path, rows=rows, guard=GuardConfig(on_bad_batch="skip"))
    trainer.train()
    trained = stored(tmp_path)
    assert "2 findings" in capfd.readouterr().err.splitlines()[-1]
    loss = trainer.evaluate(class_rows(6))["eval_loss"]
    summary, written = stored(tmp_path), (tmp_path / SUMMARY_NAME).stat().st_mtime_ns
    assert summary["later_metrics"] == {"eval_loss": loss} and summary["rows_checked"]["eval"] == 6
    assert all(summary[name] == trained[name] for name in ("step", "series", "findings", "status", "settings"))
    trainer.evaluate(class_rows(6))
    trainer.predict(class_rows(6))
    assert (tmp_path / SUMMARY_NAME).stat().st_mtime_ns == written and capfd.readouterr().err == ""


def test_a_metric_beyond_the_range_of_float_counts_as_not_finite(tmp_path):
    args = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    options = {"eval_dataset": class_rows(4, seed=1), "compute_metrics": lambda _: {"count": 10**400}}
    trainer = make_trainer("callback", tmp_path, args=args, **options)
    trainer.train()
    assert not findings(trainer) and stored(tmp_path)["metrics"]["eval_count"] is None


def test_an_evaluation_with_a_finding_counts_those_of_the_training_too(tmp_path, capfd):
    rows = class_rows()
    rows[7]["input_ids"][3] = VOCAB
    trainer = make_trainer("callback", tmp_path, rows=rows, guard=GuardConfig(on_bad_batch="skip"))
    trainer.train()
    trainer.evaluate(rows[4:12])
    assert (
        len(findings(trainer)) > 2 and f"{len(findings(trainer))} findings" in capfd.readouterr().err.splitlines()[-1]
    )


def test_ctrl_c_is_no_error(tmp_path, capfd, command):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_trainer("callback", tmp_path, args=SAVING, callbacks=[At(3, interrupt)]).train()
    printed = capfd.readouterr().err
    code, shown, _ = command("report", tmp_path)
    assert (
        code == 0
        and "interrupted after step 3" in shown
        and "error" not in (printed + shown).replace(str(tmp_path), "")
    )


def test_the_report_has_the_context_of_an_error_and_the_counts(tmp_path, command):
    with pytest.raises(ZeroDivisionError):
        make_trainer("callback", tmp_path / "out", callbacks=[At(3, lambda: 1 / 0)]).train()
    code, shown, _ = command("report", tmp_path / "out", "--html", tmp_path / "page.html")
    for text in (shown, (tmp_path / "page.html").read_text()):
        assert code == 1 and "division by zero" in text and "test_summary.py" in text


def test_a_lone_save_writes_no_summary(tmp_path):
    trainer = make_trainer("callback", tmp_path)
    trainer.train()
    (tmp_path / SUMMARY_NAME).unlink()
    trainer._save_checkpoint(trainer.model, None)
    assert (tmp_path / "checkpoint-8").is_dir() and not (tmp_path / SUMMARY_NAME).exists()


def test_it_is_up_to_date_at_a_save_and_an_error_and_carries_on_after_a_resume(entry, tmp_path):
    during = []
    callbacks = [At(3, lambda: during.append(stored(tmp_path))), At(5, lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        make_trainer(entry, tmp_path, args=SAVING, callbacks=callbacks).train()
    assert (during[0]["status"], during[0]["step"], during[0]["rows_checked"]) == ("running", 2, {"train": 8})
    failed = stored(tmp_path)
    assert (failed["status"], failed["step"], failed["error"]) == ("failed", 5, "ZeroDivisionError")

    make_trainer(entry, tmp_path, args=SAVING).train(resume_from_checkpoint=True)
    summary = stored(tmp_path)
    assert (summary["status"], summary["error"], summary["rows_checked"]) == ("finished", "", {"train": 32})
    assert (summary["steps_checked"], summary["checkpoints_sealed"], steps(summary, "resumed")) == (8, 4, [4])
    assert [point[:2] for point in summary["series"]["loss"]["points"]] == [[step, 1] for step in range(1, 9)]


def test_a_run_that_the_guard_stops_says_so(tmp_path):
    rows = class_rows()
    rows[7]["input_ids"][3] = VOCAB
    with pytest.raises(GuardError):
        make_trainer("callback", tmp_path, rows=rows).train()
    assert (stored(tmp_path)["status"], stored(tmp_path)["findings"]) == ("stopped", {"batch.id-out-of-range": 1})


def test_a_summary_that_cannot_be_read_or_written_ends_no_run(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hf_guard.runtime.reporter.logger.handlers", [caplog.handler])
    (tmp_path / SUMMARY_NAME).write_text('{"format": 1, "rows_checked": {"eval": "many"}}')
    make_trainer("callback", tmp_path).train(resume_from_checkpoint=True)
    assert stored(tmp_path)["rows_checked"] == {"train": 32}
    (tmp_path / SUMMARY_NAME).unlink()
    (tmp_path / SUMMARY_NAME).mkdir()
    assert make_trainer("callback", tmp_path).train().global_step == 8
    assert f"could not write {SUMMARY_NAME}" in caplog.text
    assert [file.name for file in tmp_path.glob("*summary*")] == [SUMMARY_NAME]


@pytest.mark.parametrize("saving", [True, False])
def test_a_run_with_a_rollback_is_one_run(saving, tmp_path):
    trainer = trained("callback", tmp_path, Jolt(), args=ROLLBACK_SAVING if saving else ARGS)
    summary = stored(tmp_path)
    (rollback,) = summary["rollbacks"]
    assert steps(summary, "loss") == [step for step in range(1, 61) if step not in LeavesOut.left_out]
    assert all(size == 1 and high < 5 for _, size, _, _, high in summary["series"]["loss"]["points"])
    assert max(loss for _, loss in rollback["loss"]) > 50 and rollback["back_to"] == 21 * saving
    assert (summary["steps_checked"], summary["checkpoints_sealed"]) == (60, 9 * saving)
    assert summary["rows_checked"] == {"train": 120}
    assert "resumed" not in summary["series"] and sum(summary["findings"].values()) == len(findings(trainer))


def test_a_run_that_gives_up_is_summed_up_to_its_sound_weights(tmp_path):
    with pytest.raises(GuardError):
        trained("callback", tmp_path, Jolt(times=9), guard=GuardConfig(on_divergence="rollback", max_rollbacks=1))
    summary = stored(tmp_path)
    assert (summary["status"], len(summary["rollbacks"]), "resumed" in summary["series"]) == ("stopped", 1, False)
    assert summary["steps_checked"] == summary["step"] == steps(summary, "loss")[-1]


def train_and_evaluate(folder):
    trainer = make_trainer("callback", folder, args=SAVING)
    trainer.train()
    trainer.evaluate(class_rows(16))
    with pytest.raises(ZeroDivisionError):
        make_trainer("trainer", folder / "resumed", args=SAVING, callbacks=[At(3, lambda: 1 / 0)]).train()
    make_trainer("trainer", folder / "resumed", args=SAVING).train(resume_from_checkpoint=True)


def test_rows_and_losses_are_summed_over_the_ranks(tmp_path):
    run_on_ranks(train_and_evaluate, tmp_path)
    summary = stored(tmp_path)
    assert (summary["ranks"], summary["steps_checked"], summary["rows_checked"]) == (2, 4, {"train": 32, "eval": 16})
    assert [checkpoint["train_rows"] for checkpoint in summary["checkpoints"]] == [16, 32]
    assert all(size == 2 and low < high for _, size, _, low, high in summary["series"]["loss"]["points"])
    resumed = stored(tmp_path / "resumed")
    assert (resumed["status"], resumed["rows_checked"], steps(resumed, "resumed")) == ("finished", {"train": 32}, [2])
    assert resumed["series"]["loss"] == summary["series"]["loss"]
