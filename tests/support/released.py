"""The source of the last release, which writes the files that this one must still open."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

COMMIT = "875ff59"


def released_source(folder):
    command = ["git", "archive", COMMIT, "relay_onnx"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs the commit {COMMIT} in git's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder
