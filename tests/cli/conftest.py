import pytest
from transformers.utils import logging

from hf_guard.cli import main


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
