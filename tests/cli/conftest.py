import onnx
import pytest

from relay_onnx.cli import main
from tests.support.deployed import dense


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, and gives what it printed. With `status=2`, what it said was wrong."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as stop:
            actual = stop.code
        out, err = capsys.readouterr()
        assert actual == status, out + err
        assert "Traceback" not in err and "bug in" not in err and "\x1b" not in out + err
        return err if status == 2 else out

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("modèles et autres") / "dense.onnx"
    onnx.save(dense(), path)
    return path


@pytest.fixture(scope="session")
def library(model):
    assert main(["compile", str(model), "-o", str(model.with_suffix(".so"))]) == 0
    return model.with_suffix(".so")
