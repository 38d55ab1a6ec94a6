import contextlib

import pytest
import tvm

from relay_onnx import InputError, ToolchainError, UnsupportedError
from relay_onnx.runtime import cpu
from relay_onnx.runtime.installed import check_version
from relay_onnx.runtime.platforms import Platform, host_platform
from relay_onnx.targets import parse_target, target_options

X86 = "llvm -mtriple=x86_64-linux-gnu"


def required(target):
    return cpu.required_by(target_options(parse_target(target)))


def test_a_target_is_a_string_a_dict_or_a_target():
    options = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+dotprod"]}
    for target in ("llvm -mtriple=aarch64-linux-gnu -mattr=+neon,+dotprod", options, tvm.target.Target(options)):
        assert required(target) == cpu.CpuNeeds("aarch64", ("asimd", "asimddp"))


@pytest.mark.parametrize(
    ("triple", "name"),
    [
        ("x86_64-unknown-linux-musl", "x86_64-linux-musl"),
        ("x86_64-pc-linux-gnu.2.17", "x86_64-linux-gnu.2.17"),
        ("aarch64-linux-android24", "aarch64-linux-android.24"),
        ("x86_64-w64-mingw32", "x86_64-windows-gnu"),
        ("x86_64-windows-gnu", "x86_64-windows-gnu"),
        ("arm64-apple-darwin23.1.0", "aarch64-macos"),
        ("aarch64-apple-macosx14.0", "aarch64-macos.14.0"),
    ],
)
def test_triples_as_people_spell_them(triple, name):
    assert str(Platform.of(target_options(parse_target(f"llvm -mtriple={triple}")))) == name


def test_required_features_follow_from_the_cpu():
    assert required(f"{X86} -mcpu=x86-64").features == ()
    assert {"avx2", "fma"} <= set(required(f"{X86} -mcpu=x86-64-v3").features) - {"avx512f"}
    assert "avx512_vnni" in required(f"{X86} -mcpu=cascadelake").features


def test_instructions_that_cannot_be_checked_for_are_not_used():
    assert not cpu.llvm_features(target_options(parse_target(f"{X86} -mcpu=sierraforest"))) & cpu.UNLISTED


def test_the_host_target_uses_what_this_cpu_has_and_no_more(monkeypatch):
    known = set(cpu.FEATURES[host_platform().architecture].values())
    assert set(required("llvm").features) == cpu.host_features() & known
    masked = cpu.host_features() - {"avx2", "popcnt", "crc32"}
    monkeypatch.setattr(cpu, "host_features", lambda: masked)
    assert set(required("llvm -mcpu=native").features) <= masked


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("opencl", UnsupportedError, "use llvm, portable, wasm32 or cuda"),
        ("llvm -mtriple=x86_64-freebsd", UnsupportedError, "use one like x86_64-linux-gnu.2.17"),
        ("llvm -mtriple=aarch64-apple-ios", UnsupportedError, "is not supported"),
        ("llvm -mtriple=x86_64-pc-windows-msvc", UnsupportedError, "for a DLL, use x86_64-windows-gnu"),
        ("portable -mcpu=haswell", InputError, "takes no -mcpu"),
        (f"{X86} -mcpu=x86-64,haswel", InputError, "did you mean haswell"),
        (f"{X86} -mcpu=,", InputError, "lists 0 CPUs"),
        (f"{X86} -mcpu=x86-64,haswell", UnsupportedError, "has several CPU levels"),
        ("llvm -mtriple=nonsense", UnsupportedError, "-mtriple=nonsense is not supported"),
        (f"{X86} -mcpu=haswel", InputError, "did you mean haswell"),
        (f"{X86} -mattr=avx2", InputError, "starts with"),
        (f"{X86} -mattr=+neon", InputError, r"\+neon, which LLVM does not know"),
        ("llvm -speed=11", InputError, "is not valid"),
        ("", InputError, "is not a target"),
        (None, InputError, "is not a target"),
    ],
)
def test_wrong_targets(target, error, message):
    with pytest.raises(error, match=message):
        parse_target(target)


@pytest.mark.parametrize(
    ("version", "is_taken"), [("0.13.0", False), ("0.9.dev0", False), ("0.14.dev273", True), ("1.0", True)]
)
def test_the_oldest_tvm(version, is_taken):
    with contextlib.nullcontext() if is_taken else pytest.raises(ToolchainError, match=r"needs 0\.14 or later"):
        check_version(version)
