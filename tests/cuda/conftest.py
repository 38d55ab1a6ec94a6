import ctypes.util

import pytest

import relay_onnx
from relay_onnx.backends.cuda import nvcc
from tests.cuda import emulator


@pytest.fixture(scope="session")
def compiler():
    try:
        return nvcc.find()
    except relay_onnx.ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def driver(compiler, tmp_path_factory):
    if ctypes.util.find_library("cuda"):
        pytest.skip("the emulator cannot take the place of a real driver")
    return emulator.load_driver(emulator.build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def sources():
    """The CUDA source of each model that has been compiled for the `emulated` GPU."""
    return []


@pytest.fixture
def emulated(driver, sources, monkeypatch):
    """There is a GPU, and what is compiled for it skips nvcc."""

    def fatbin(source, _architectures):
        sources.append(source)
        return emulator.with_source(emulator.NO_MACHINE_CODE, source)

    monkeypatch.setenv("EMULATED_GPU", "sm_90")
    monkeypatch.setattr("relay_onnx.backends.cuda.nvcc.fatbin", fatbin)
    return driver
