"""The script that tries the installations, with stand-ins for Python and pip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "package"

STAND_IN = """#!/bin/sh
case "$*" in
    "-m venv environment")
        mkdir -p environment/bin
        for name in python pip relay-onnx; do ln -s "$0" environment/bin/$name; done ;;
    compile*) touch model.so ;;
    *git+file://*)
        cd "${4#git+file://}"
        echo "shallow: $(git rev-parse --is-shallow-repository), file: $(git show HEAD:file)" ;;
esac
"""


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_pip_is_never_given_a_shallow_repository(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgSign=false"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, capture_output=True, check=True)

    git("init", "whole")
    for text in ("old", "new"):
        (tmp_path / "whole" / "file").write_text(text)
        git("-C", "whole", "add", "file")
        git("-C", "whole", "commit", "--message", text)
    git("clone", "--depth=1", (tmp_path / "whole").as_uri(), "shallow")
    (tmp_path / "shallow" / ".ci").mkdir()
    script = shutil.copy(SCRIPT, tmp_path / "shallow" / ".ci")
    stand_in = tmp_path / "stand-in"
    stand_in.write_text(STAND_IN)
    stand_in.chmod(0o755)
    environment = os.environ | {"PYTHON": str(stand_in), "GIT_NO_LAZY_FETCH": "1"}
    assert "shallow: false, file: new" in subprocess.check_output(["bash", script], env=environment, text=True)
