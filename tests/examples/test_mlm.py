import pytest
from transformers import AutoTokenizer

from run_mlm_guarded import main


@pytest.fixture
def text(tmp_path):
    lines = [" ".join(f"w{5 + (row + 7 * at) % 90}" for at in range(12)) for row in range(80)]
    (tmp_path / "text.txt").write_text("\n\n".join(lines).replace("w33 w40", "w33 aspirin"))
    return ["--train_file", tmp_path / "text.txt", "--do_train", "--do_eval", "--max_seq_length", 16]


@pytest.mark.parametrize("layout", [["--line_by_line"], []])
def test_the_three_guards_give_the_same_results(run, text, layout):
    flags = [*text, *layout, "--max_steps", 4]
    off, *guarded = (run(main, way, *flags, "--guard", way) for way in ("off", "callback", "trainer"))
    assert guarded == [off, off] and off["perplexity"] > 1


def test_a_token_that_the_model_lacks_stops_with_the_text_and_the_fix(run, text, model, tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["aspirin"])
    tokenizer.save_pretrained(tmp_path / "larger")
    flags = [*text, "--line_by_line", "--tokenizer_name", tmp_path / "larger"]
    with pytest.raises(IndexError):
        run(main, "off", *flags, "--guard", "off")
    with pytest.raises(SystemExit) as ended:
        run(main, "guarded", *flags)
    said = capsys.readouterr().err
    assert ended.value.code == 1 and ">>aspirin<<" in said and "resize_token_embeddings" in said
