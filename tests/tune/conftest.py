import pytest

from gemmweave.tune import tuner


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    for name, value in {"PROPOSALS": 4, "NEIGHBOURS": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(tuner, name, value)
