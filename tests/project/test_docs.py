"""The manual's examples run, and its steps for Relay are those that `make test-relay` takes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from relay_onnx.runtime.installed import installed_dialect
from tests.support.checking import parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What an example may take for granted: the file model.onnx, and an input `x` for it.
MODEL = parse("""
    g (float[batch, 3, 224, 224] x) => (float[batch, 3] y) {
        pooled = GlobalAveragePool(x)
        flat = Flatten(pooled)
        y = Softmax(flat)
    }""")
PRELUDE = "x = __import__('numpy').ones((1, 3, 224, 224), 'float32')"


def examples(page):
    """A page's Python blocks, less those that need the other dialect."""
    other = "relax" if installed_dialect() == "relay" else "relay"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not re.search(rf"tvm\.{other}\b|from tvm import .*\b{other}\b", block)]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    tests = "[test() for name, test in list(globals().items()) if name.startswith('test_')]"
    (tmp_path / "examples.py").write_text("\n".join([PRELUDE, *examples(page), tests]))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_relay_is_tested_as_its_users_install_it():
    recipe = (ROOT / "Makefile").read_text().partition("\n.venv-relay/ready:")[2]
    steps = re.findall(r"pip install .*", recipe.replace("$$", "$"))
    page = (ROOT / "docs/relay.md").read_text().replace(' --target="$folder"', "")
    assert steps == re.findall(r"^pip install .*", page, re.MULTILINE)

    declared = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    on_linux = [name for name in re.findall(r'"(.*?)"', declared[1]) if "win32" not in name]
    besides_tvm = [name for name in on_linux if not name.startswith("apache-tvm")]
    assert [name.strip('"') for name in steps[0].split()[2:]] == ["$same_numpy", *besides_tvm]
