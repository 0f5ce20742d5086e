import sys
import warnings

import pytest

from gemmweave import progress
from gemmweave.cli import main
from gemmweave.runtime import cuda
from tests.support.cli import Outcome


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. An exception that would be a traceback fails the test."""
    monkeypatch.setattr(cuda, "why_no_gpu", lambda: "the test hides it")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(progress, "PATIENCE", 3600)  # so that a slow machine adds no line to standard error

    def run(command, *more):
        monkeypatch.setattr(sys, "argv", ["gemmweave", *command.split(), *map(str, more)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run
