"""Runs `on_device.py`, and a sample of the other tests, in one process whose Trainers use the stand-in accelerator."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch

from tests.testbed.ranks import _context, run_in_processes

pytestmark = pytest.mark.skipif(
    torch.accelerator.is_available() or not hasattr(torch._C, "_acc"),
    reason="needs a torch that takes a device written in Python, and no real accelerator",
)

TESTS = Path(__file__).parents[1]
SAMPLE = {
    "accelerator/on_device.py": [""],
    "faults/test_catalogue.py": [
        "unwritten_memory_among_the_token_types",
        "classes_counted_from_one",
        "few_bad_rows_skipped",
        "nan_in_a_row]",
        "micro_batch_with_every_label_ignored",
        "one_row_needs_too_much_memory",
        "table_resized_since_the_save",
        "own_mask_that_is_not_causal",
    ],
    "gpu/test_catalogue.py": ["classes_counted_from_one"],
    "habits/test_batches.py": ["test_a_collator_counts_its_calls", "test_a_batch_is_a_tuple_of_tensors"],
    "habits/test_callbacks.py": ["test_a_callback_predicts_inside_an_accumulation_window"],
    "habits/test_evaluation.py": ["test_several_evaluation_sets"],
    "habits/test_faults_in_habits.py": ["a nested batch-id-9", "fields of other names-label-9", "second task-id-9"],
    "habits/test_loaders.py": ["test_the_loader_is_a_list"],
    "habits/test_optimizers.py": ["test_a_callback_replaces_the_optimizer_in_mid_run"],
    "rehearsal/test_laws.py": ["test_attention_to_later_tokens"],
    "rehearsal/test_no_harm.py": ["test_training_afterwards_is_the_same[changes_frozen_weights]"],
    "trainer/test_rerunning.py": ["leave_the_run_as_it_was[{'backward': True}]"],
}
PICKS = [(file, name) for file, names in SAMPLE.items() for name in names]


class Sampling:
    """A plug-in for the inner pytest."""

    def __init__(self):
        self.picks, self.outcomes = {}, defaultdict(list)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            for file, name in PICKS:
                if item.path == TESTS / file and name in item.name:
                    self.picks[item.nodeid] = file, name
        items[:] = [item for item in items if item.nodeid in self.picks]

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.when == "call" and report.passed):
            self.outcomes[self.picks[report.nodeid]].append(f"{report.nodeid}\n{report.longreprtext}" * report.failed)


def _run_sample(folder):
    from tests.accelerator import stand_in

    stand_in.install()
    sampling, options = Sampling(), ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
    pytest.main([*options, *(str(TESTS / file) for file in SAMPLE)], plugins=[sampling])
    assert sampling.outcomes, "The sample could not be collected. The captured output says why."
    return sampling.outcomes


@pytest.fixture(scope="module")
def outcomes():
    return run_in_processes(_context, _run_sample, [()], time_limit=600)[0]


@pytest.mark.parametrize(("file", "name"), PICKS)
def test_on_the_stand_in(outcomes, file, name):
    assert outcomes[file, name], "No such test has run."
    assert not any(outcomes[file, name]), "\n".join(outcomes[file, name])
