"""Static archives, and what the name of an output promises."""

import shutil

import onnx
import pytest

import relay_onnx
from relay_onnx.cli import main
from relay_onnx.codegen import archive, toolchain
from tests.platforms.elsewhere import bundled, run
from tests.runtime.test_bundle import generated
from tests.support.checking import oracle, parse
from tests.support.deployed import LOG, dense, tool

PROGRAM = r"""
#include <assert.h>
#include <stdio.h>

#include "dense.h"
#include "my-log.h"
#include "other.h"

static float numbers[300 * 64];

static void run_dense(RelayOnnxModel *model) {
  RelayOnnxTensor inputs[] = {{numbers, sizeof numbers, 2, (int64_t[]){300, 64}},
                              {numbers, 300 * sizeof(float), 2, (int64_t[]){300, 1}}};
  RelayOnnxTensor output;
  assert(relay_onnx_run(model, inputs, &output) == 0);
  for (int i = 1; i <= 96; i++) printf("%.9g ", ((const float *)output.data)[300 * i - 1]);
  relay_onnx_destroy(model);
}

int main(void) {
  for (int i = 0; i < 300 * 64; i++) numbers[i] = (float)(i * 7 % 17) / 8 - 1;
  RelayOnnxModel *log = relay_onnx_create_my_log(1);
  run_dense(relay_onnx_create_dense(0));
  run_dense(relay_onnx_create_other(2));
  RelayOnnxState *state = relay_onnx_state_create(log);
  RelayOnnxTensor inputs[] = {{numbers, 8, 2, (int64_t[]){2, 1}}, {&(int64_t){1}, 8, 0, NULL}};
  RelayOnnxTensor output;
  assert(relay_onnx_run_with_state(log, state, inputs, &output) != 0 && *relay_onnx_last_error());
  inputs[1].data = &(int64_t){0};
  assert(relay_onnx_run_with_state(log, state, inputs, &output) == 0 && ((const float *)output.data)[1] == numbers[1]);
  assert(!relay_onnx_create_dense(-1));
  relay_onnx_state_destroy(state);
  relay_onnx_destroy(log);
}
"""


def test_several_models_in_one_static_program(tmp_path, compiled):
    other = dense(weights=generated(64, 96))
    compiled.export(tmp_path / "libdense.a")
    relay_onnx.compile(other, "portable").export(tmp_path / "other.a")
    onnx.save(LOG, tmp_path / "log.onnx")
    assert main(["compile", str(tmp_path / "log.onnx"), "--state", "auto", "-o", str(tmp_path / "libmy-log.a")]) == 0
    (tmp_path / "program.c").write_text(PROGRAM)
    inputs = [generated(300, 64), generated(300, 1)]
    expected = [y for model in (dense(), other) for y in oracle(model, inputs)[0].flat[299::300]]
    for options in (["-static", "-Wl,--fatal-warnings"], ["-fsanitize=address,undefined"]):
        libraries = ["-L.", "-ldense", "other.a", "-lmy-log", "-lm", "-pthread"]
        run("cc", "-Wall", "-Wextra", "-Werror", *options, "program.c", *libraries, "-o", "program", cwd=tmp_path)
        assert list(map(float, run(tmp_path / "program").split())) == pytest.approx(expected, abs=1e-5)

    assert main(["inspect", "--verify", str(tmp_path / "other.a")]) == 0
    with pytest.raises(relay_onnx.LibraryError, match="is a static archive"):
        relay_onnx.load(tmp_path / "other.a")


def test_what_an_archive_refuses(tmp_path, compiled, library, monkeypatch):
    (tmp_path / "mine.h").write_text("mine")
    for name, message in [("libmine.a", "would overwrite"), ("librelay_onnx.a", "name the archive for its model")]:
        with pytest.raises(relay_onnx.InputError, match=message):
            compiled.export(tmp_path / name)
    with pytest.raises(relay_onnx.InputError, match=r"end its name in \.so"):
        relay_onnx.load(library).export(tmp_path / "libloaded.a")
    monkeypatch.setattr(archive, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(relay_onnx.UnsupportedError, match="export a shared library"):
        compiled.export(tmp_path / "liblarge.a")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine.h", "mine")]


@pytest.mark.parametrize(
    ("name", "message"), [("m.dll", "windows-gnu"), ("m.DYLIB", "apple-macos"), ("m.wasm", "wasm32"), ("m.o", r"\.a$")]
)
def test_a_suffix_for_something_else_is_an_error(tmp_path, compiled, name, message):
    with pytest.raises(relay_onnx.InputError, match=message):
        compiled.export(tmp_path / name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("abi", ["musl", "gnu.2.17"])
def test_a_library_never_gets_another_c_library_than_it_asks_for(tmp_path, monkeypatch, abi):
    monkeypatch.setattr(toolchain, "_zig", lambda: None)
    model = relay_onnx.compile(
        parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), f"llvm -mtriple=x86_64-linux-{abi}"
    )
    with pytest.raises(relay_onnx.ToolchainError, match="does not link for x86_64-linux"):
        model.export(tmp_path / "model.so", cc=shutil.which("cc"))
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: name if name == "cc" else None)
    with pytest.raises(relay_onnx.ToolchainError, match="pip install ziglang"):
        model.export(tmp_path / "model.so")


def test_a_library_that_would_shadow_a_module_gets_a_warning(tmp_path, compiled):
    (tmp_path / "model.py").touch()
    with pytest.warns(UserWarning, match="in place of model.py"):
        compiled.export(tmp_path / "model.so")


def test_a_bundle_builds_with_cmake(tmp_path, compiled):
    bundled(compiled, tmp_path / "a bundle")
    run(tool("cmake"), "-S", "a bundle", "-B", "built", cwd=tmp_path)
    run(tool("cmake"), "--build", "built", cwd=tmp_path)
    assert run(tmp_path / "built" / "example", "n=3").startswith("y: float32[3, 96] = 0.0203")
