import pytest

from relay_onnx.testing.contexts import TARGETS
from tests.kernels.sweeping import Numbers, Sweep


@pytest.fixture(params=["llvm", "baseline"])
def sweep(request):
    """Its numbers are seeded by the test's name, so each target meets other sizes."""
    return Sweep(TARGETS[request.param], Numbers(list(request.node.name.encode())))
