import pytest

import relay_onnx
from tests.support.checking import parse
from tests.support.deployed import dense


@pytest.fixture(scope="session")
def compiled():
    return relay_onnx.compile(dense())


@pytest.fixture(scope="session")
def library(compiled, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "dense.so"
    compiled.export(path)
    return path


@pytest.fixture(scope="session")
def negation(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "negation.so"
    relay_onnx.compile(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")).export(path)
    return path
