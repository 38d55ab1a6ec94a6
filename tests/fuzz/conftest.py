import pytest

from tests.fuzz.net import Net


@pytest.fixture(scope="session")
def net():
    with Net() as net:
        yield net
