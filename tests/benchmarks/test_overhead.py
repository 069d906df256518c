import re

import pytest

from benchmarks import overhead
from benchmarks.ratios import paired_ratio


def test_a_few_spoilt_turns_do_not_move_the_ratio():
    ratio, low, high = paired_ratio([[(1.1, 1.0)] * 18 + [(9.0, 1.0), (1.0, 9.0)]])
    assert (ratio, low, high) == pytest.approx((1.1, 1.1, 1.1))


def test_the_table_has_a_ratio_for_one_process_and_for_two_ranks(capsys):
    overhead.main(["--workloads", "toy", "--contenders", "GuardedTrainer", "--seconds", "0", "--lives", "1"])
    rows = re.findall(r"^\| (One-layer.*?) \| wall \|.*\| \d\.\d+ ± ", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["One-layer toy BERT", "One-layer toy BERT, 2 gloo ranks"]
