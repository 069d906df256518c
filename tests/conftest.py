import gc
import importlib.util
import os
import tempfile
from functools import cache
from importlib import metadata

os.environ.update(HF_GUARD="strict", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch._dynamo import convert_frame
from transformers.utils import logging

from hf_guard.cli import main
from tests.testbed.ranks import make_cuda_repeatable, uses_cuda

_records = tempfile.TemporaryDirectory(prefix="hf-guard-records-")  # not the home folder, for child processes either
os.environ["HF_GUARD_RECORDS"] = _records.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs torch-xla: run `make test-xla`")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


_metadata = cache(metadata.metadata)


@pytest.fixture(autouse=True)
def quick_trainers(monkeypatch):
    """Removes two fixed costs of each Trainer, which together exceed those of a tiny model's steps."""
    monkeypatch.setattr(metadata, "metadata", _metadata)  # accelerate parses packages' metadata on every use
    gc.collect()
    gc.freeze()  # `train()` collects garbage, which would walk every imported library


@pytest.fixture(autouse=True)
def fresh_accelerate():
    environment = dict(os.environ)  # transformers 4.57 passes mixed precision and compilation on through it
    yield
    os.environ.clear()
    os.environ.update(environment)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def nothing_compiled():
    """The guard watches less in a process that holds compiled code."""
    yield
    if convert_frame.input_codes.seen:
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def repeatable_cuda():
    if uses_cuda():
        make_cuda_repeatable()


@pytest.fixture(params=["callback", "trainer"])
def entry(request):
    """Each way in to the guards, for `testbed.make_trainer`."""
    return request.param


@pytest.fixture
def command(capfd):
    """Runs `hf-guard`, and gives its exit code, its output and its errors."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return (ended.value.code, *capfd.readouterr())

    verbosity = logging.get_verbosity()
    yield run
    logging.set_verbosity(verbosity)
