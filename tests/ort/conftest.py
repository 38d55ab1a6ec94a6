import pytest

from relay_onnx import api


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of the entries, which is each test's own."""
    monkeypatch.setenv("RELAY_ONNX_CACHE", str(tmp_path / "a cache"))
    monkeypatch.delenv("RELAY_ONNX_CACHE_SIZE", raising=False)
    return tmp_path / "a cache" / "libraries"


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each time that a model is built."""
    seen = []
    build = api.build
    monkeypatch.setattr(api, "build", lambda *given, **named: seen.append(given) or build(*given, **named))
    return seen
