import re
from functools import partial

import pytest

from tests.faults import CASES
from tests.testbed import make_trainer, same_weights

STOPS_OR_WARNS = ("raised", "warned")
FOLLOWING = tuple(
    f"tests.faults.{group}." for group in ("batch", "step", "resume", "mesh", "reports", "tokens", "data_reports")
)
NEED_TWO_GPUS = {"two_gpus_and_no_launcher", "a_plain_tensor_left_on_the_first_device"}
LACK_THE_RAW_DATA = {
    "spans_counted_in_characters",
    "no_answer_is_ever_found_in_its_context",
    "only_one_class_left_after_reducing_the_labels",
    "targets_tokenized_as_the_source_language",
}
NOT_FOLLOWED = NEED_TWO_GPUS | LACK_THE_RAW_DATA
"""Every other case of those groups that stops or warns follows its fix."""


def cases(wanted):
    return [
        pytest.param(case, id=f"{case.play.__module__}.{case.name}", marks=[pytest.mark.xla] * case.xla)
        for case in CASES
        if wanted(case)
    ]


def test_no_two_cases_share_a_name():
    assert len({case.name for case in CASES}) == len(CASES)


def play(case, entry, tmp_path):
    return case.run(partial(make_trainer, entry), tmp_path / entry)


def assert_named(case, entry, tmp_path):
    """Plays a fault under the guard, and gives the findings that have its code."""
    guarded = play(case, entry, tmp_path)
    named = [finding for finding in guarded.findings if finding.code == case.code]
    assert named, (entry, guarded.error, guarded.findings)
    assert set(case.rows) <= {row for finding in named for row in finding.rows}
    assert not any(finding.code.endswith("check-failed") for finding in guarded.findings)
    if all(finding.action == "repaired" for finding in named):
        assert guarded.right, (entry, guarded.error)
    return named


@pytest.mark.parametrize("case", cases(lambda case: case.code))
def test_a_fault_spoils_the_stock_run_and_is_named_by_the_guard(case, tmp_path):
    stock = play(case, "stock", tmp_path)
    if stock.right and not case.in_all_versions:
        pytest.skip("this version of transformers does not have the fault")
    assert not stock.right
    assert re.search(case.stock_error, stock.error or "") if case.stock_error else stock.error is None, stock.error

    named = []
    for entry in case.entries:
        named = assert_named(case, entry, tmp_path)

    told = next((finding for finding in named if finding.action in STOPS_OR_WARNS), None)
    if told and case.play.__module__.startswith(FOLLOWING) and case.name not in NOT_FOLLOWED:
        assert case.follows_its_fix
        cured = play(case.following(told), entry, tmp_path / "cured")
        left = [finding for finding in cured.findings if finding.action in STOPS_OR_WARNS]
        assert (cured.error, left, cured.right) == (None, [], True), told.fix


@pytest.mark.parametrize("case", cases(lambda case: not case.code))
def test_a_look_alike_draws_no_finding_and_trains_the_same_weights(case, tmp_path):
    stock = play(case, "stock", tmp_path)
    if not stock.right and not case.in_all_versions:
        pytest.skip("the stock Trainer of this version cannot do this")
    assert stock.right, stock.error
    for entry in case.entries:
        guarded = play(case, entry, tmp_path)
        assert (guarded.error, guarded.findings, guarded.right) == (None, [], True)
        assert same_weights(guarded.weights, stock.weights)
