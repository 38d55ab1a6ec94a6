"""onnxruntime's CUDA provider, on the emulated GPU."""

import numpy as np
import pytest

from relay_onnx import UnsupportedError, ort
from relay_onnx.ort import providers
from tests.support.deployed import dense, dense_case


def test_the_cuda_provider_is_the_cuda_target(emulated, sources, tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_ONNX_CACHE", str(tmp_path))
    monkeypatch.setattr(providers, "_why_no_cuda", providers._why_no_cuda.__wrapped__)
    both = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert (ort.get_available_providers(), ort.get_device()) == (both, "GPU")
    model = dense().SerializeToString()
    inputs, expected = dense_case(3)

    session = ort.InferenceSession(model)
    assert (session.get_providers(), sources) == (both[1:], [])
    session.set_providers([(both[0], {"device_id": 0})])
    for started in (session, ort.InferenceSession(model, providers=both)):
        assert (started.get_providers(), len(sources)) == (both, 1)
        np.testing.assert_allclose(started.run(None, inputs)[0], expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(UnsupportedError, match="CUDA_VISIBLE_DEVICES"):
        session.set_providers([(both[0], {"device_id": 1})])
