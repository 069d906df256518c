import pytest
import transformers

from hf_guard.findings.reading import read_log
from run_glue_guarded import main

OLD_FLAGS = ["--overwrite_output_dir", "--evaluation_strategy", "no", "--warmup_ratio", 0.1, "--no_cuda"]
BOTH = ["--do_train", "--do_eval", "--max_seq_length", 16, "--num_train_epochs", 1]


def pairs(count):
    return [(f'w{5 + row} " w7', f"w9 w{50 - row}", ("entailment", "not_entailment")[row % 2]) for row in range(count)]


@pytest.fixture
def rte(tmp_path):
    for name, count in (("train", 24), ("dev", 9)):
        lines = [
            "index\tsentence1\tsentence2\tlabel",
            *("\t".join([str(n), *row]) for n, row in enumerate(pairs(count))),
        ]
        (tmp_path / f"{name}.tsv").write_text("\n".join(lines))
    return ["--task_name", "rte", "--data_dir", tmp_path]


def test_the_three_guards_give_the_same_results_and_no_row_is_lost(run, rte):
    off, *guarded = (run(main, way, *rte, *BOTH, *OLD_FLAGS, "--guard", way) for way in ("off", "callback", "trainer"))
    assert guarded == [off, off]
    assert (off["train_samples"], off["eval_samples"]) == (24, 9) and "eval_accuracy" in off


def test_a_second_start_resumes(run, rte, tmp_path):
    saving = ["--save_steps", 3, "--lr_scheduler_type", "constant"]
    whole = run(main, "whole", *rte, *BOTH, *saving)
    run(main, "parts", *rte, *BOTH, *saving, "--max_steps", 3)
    assert run(main, "parts", *rte, *BOTH, *saving)["eval_loss"] == whole["eval_loss"]
    log = tmp_path / "parts" / "hf_guard.jsonl"
    if transformers.__version__.startswith("5.0."):
        # It saves BERT's LayerNorm as gamma and beta, and its Trainer does not load them back.
        logged = read_log(log)
        assert [finding.code for finding in logged.findings] == ["resume.weights-reloaded"] and not logged.unread
    else:
        assert not log.exists()


def test_a_spreadsheets_export_reads_like_the_clean_file(run, tmp_path):
    rows = [(f"w{5 + row} w6", "ab"[row % 2]) for row in range(12)]
    clean, messy = tmp_path / "clean.csv", tmp_path / "messy.csv"
    clean.write_text("\n".join(["sentence,label", *map(",".join, rows)]))
    messy.write_text("\r\n".join(["Export;", "SENTENCE;Label", ";", *map(";".join, rows), ""]), encoding="utf-8-sig")
    first, second = (
        run(main, each.stem, "--train_file", each, "--validation_file", each, *BOTH) for each in (clean, messy)
    )
    assert first == second and first["train_samples"] == 12


def test_a_missing_folder_is_one_line(run, capsys):
    with pytest.raises(SystemExit) as ended:
        run(main, "out", "--task_name", "rte", "--data_dir", "nowhere", *BOTH)
    assert ended.value.code == 2 and "nowhere" in capsys.readouterr().err
