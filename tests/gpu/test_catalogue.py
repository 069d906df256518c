"""The faults of the catalogue on a device. The stock Trainer plays them on the CPU, where it cannot lose a GPU."""

import pytest
import torch

from tests.faults.test_catalogue import assert_named, cases
from tests.testbed import device

if device() == "cpu":
    pytest.skip("needs TEST_DEVICE=cuda, or the stand-in accelerator", allow_module_level=True)


@pytest.mark.parametrize(
    "case", cases(lambda case: case.code and case.entries and case.in_all_versions and not case.xla)
)
def test_a_fault_is_named_and_the_device_stays_usable(case, tmp_path):
    assert_named(case, case.entries[0], tmp_path)
    assert torch.ones(2, device=device()).sum().item() == 2
