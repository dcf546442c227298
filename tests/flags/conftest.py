import pytest


@pytest.fixture(autouse=True)
def _bare_surroundings(monkeypatch, tmp_path):
    monkeypatch.delenv("G_ZERO_STORAGE", raising=False)
    monkeypatch.delenv("G_ZERO_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
