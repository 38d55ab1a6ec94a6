import pytest

from relay_onnx.backends.cpu import cached
from relay_onnx.testing.contexts import TARGETS
from tests.kernels.sweeping import Numbers, Sweep


@pytest.fixture(params=["llvm", "baseline"])
def sweep(request):
    """Its numbers are seeded by the test's name, so each target meets other sizes."""
    return Sweep(TARGETS[request.param], Numbers(list(request.node.name.encode())))


@pytest.fixture(params=["attention", "cached_attention"])
def attention_kernel(request, monkeypatch):
    """Either serves any attention, whichever would have been chosen."""
    monkeypatch.setattr(cached, "suits", lambda _: request.param == "cached_attention")
    return request.param
