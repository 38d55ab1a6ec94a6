"""What would crash or hang raw TVM. Each test has a process of its own."""

import collections
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.codegen import linking
from relay_onnx.runtime.installed import installed_dialect
from tests.support.checking import parse
from tests.support.deployed import dense, python

LOADED = """
    import os, sys
    import numpy as np
    import relay_onnx

    model = relay_onnx.load(sys.argv[1])

    def run(model, rows=500):
        return model.run({"x": np.ones((rows, 64), "f4"), "bias": np.ones((rows, 1), "f4")})[0]
"""


def test_run_time_faults_leave_the_model_usable(tmp_path):
    proto = parse("""g (float[n] x, float[m] z, int64[1] index, int64[2] shape, int32[2] divisor)
                     => (float[1] picked, float[?, ?] folded, float[?] total, int32[2] quotient) {
        picked = Gather(x, index)
        folded = Reshape(x, shape)
        total = Add(x, z)
        dividend = Constant<value = int32[2] {-2147483648, 6}>()
        quotient = Div(dividend, divisor)
    }""")
    relay_onnx.compile(proto).export(tmp_path / "faults.so")
    said = python(
        """
        import sys
        import relay_onnx

        model = relay_onnx.load(sys.argv[1])
        good = {"x": [1, 2, 3, 4], "z": [1, 1, 1, 1], "index": [-1], "shape": [2, 2], "divisor": [-1, 2]}
        faults = [{"index": [4]}, {"index": [-2**62]}, {"shape": [3, 1]}, {"shape": [2**31 - 1, 2**31 - 1]},
                  {"shape": [-2, -2]}, {"z": [1, 1, 1]}, {"divisor": [1, 0]}]
        for fault in faults:
            try:
                model.run(good | fault)
            except relay_onnx.InputError as error:
                print(error)
            picked, folded, total, quotient = (output.tolist() for output in model.run(good))
            assert (picked, folded, total, quotient[1]) == ([4], [[1, 2], [3, 4]], [2, 3, 4, 5], 3)
        """,
        tmp_path / "faults.so",
    ).splitlines()
    assert len(said) == 7
    assert "out of range" in said[0] and "zero" in said[6]


def test_a_result_too_large_for_memory_is_an_error(tmp_path):
    proto = parse("g (int64[2] shape, float[1] x) => (float[?, ?] y) { y = Expand(x, shape) }")
    relay_onnx.compile(proto).export(tmp_path / "expand.so")
    python(
        """
        import resource, sys
        import relay_onnx

        model = relay_onnx.load(sys.argv[1])
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**32
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for size in (2**19, 2**31 - 1):
            try:
                model.run({"shape": [size, size], "x": [1]})
                sys.exit("it ran")
            except relay_onnx.InputError:
                assert model.run({"shape": [1, 2], "x": [3]})[0].tolist() == [[3, 3]]
        """,
        tmp_path / "expand.so",
    )


def test_a_forked_child_runs_and_exits(library, tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    python(
        LOADED
        + """
    import time

    models = [model, relay_onnx.compile(sys.argv[2])]
    expected = [run(model) for model in models]
    for pause in (0, 0.1):  # the workers are spinning, then asleep
        time.sleep(pause)
        if (child := os.fork()) == 0:
            sys.exit(0 if all(np.array_equal(run(model), y) for model, y in zip(models, expected)) else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(run(model), expected[0])
    """,
        library,
        tmp_path / "dense.onnx",
    )


def test_without_a_c_compiler_a_model_runs_even_after_fork_but_is_not_exported(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    said = python(
        """
        import os, sys
        import numpy as np
        import relay_onnx

        os.environ["CC"] = "no-such-compiler"
        model, cores = relay_onnx.compile(sys.argv[1]), os.sched_getaffinity(0)
        inputs = {"x": np.ones((500, 64), "f4"), "bias": np.ones((500, 1), "f4")}
        (expected,) = model.run(inputs)
        assert os.sched_getaffinity(0) == cores
        if (child := os.fork()) == 0:
            os._exit(0 if np.array_equal(model.run(inputs)[0], expected) else 1)
        assert os.waitpid(child, 0)[1] == 0
        try:
            model.export(sys.argv[2])
        except relay_onnx.ToolchainError as error:
            print(error)
        """,
        tmp_path / "dense.onnx",
        tmp_path / "dense.so",
    )
    assert "'no-such-compiler' was not found" in said


def test_threads_come_and_go_with_the_model(library):
    python(
        LOADED
        + """
    from relay_onnx.runtime.threads import thread_count

    def threads():
        return len(os.listdir("/proc/self/task"))

    before, cores = threads(), os.sched_getaffinity(0)
    alone = run(single := relay_onnx.load(sys.argv[1], threads=1))
    assert threads() == before
    assert np.array_equal(run(model), alone)
    run(model, 50_000)
    assert threads() == before + thread_count(None) - 1 and os.sched_getaffinity(0) == cores
    del model, single
    import time; time.sleep(0.1)  # a thread that has been joined is listed a moment longer
    assert threads() == before
    assert "dense.so" not in open("/proc/self/maps").read()
    """,
        library,
    )


def test_loading_and_running_need_only_numpy(library, tmp_path):
    for package in (np, relay_onnx):
        for folder in Path(package.__file__).parents[1].glob(f"{package.__name__}*"):
            (tmp_path / folder.name).symlink_to(folder)
    script = textwrap.dedent(LOADED) + "print(run(model).shape)"
    for arguments, printed in [(["-c", script], "(500, 96)"), (["-m", "relay_onnx", "run"], "y: float32[1, 96]")]:
        command = [sys.executable, "-S", *arguments, library]
        assert printed in subprocess.check_output(command, cwd=tmp_path, env={}, text=True)


def test_memory_stays_flat_while_shapes_change(library):
    python(
        LOADED
        + """
    model = relay_onnx.load(sys.argv[1], threads=1)
    x, bias = np.ones((3000, 64), "f4"), np.ones((3000, 1), "f4")

    def resident_after(steps):
        for step in steps:
            rows = step * 7 % 2999 if step % 100 == 0 else step % 5
            model.run({"x": x[:rows], "bias": bias[:rows]})
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled = resident_after(range(10_000))
    growth = resident_after(range(10_000, 100_000)) - settled
    assert growth < 2e6, growth
    """,
        library,
    )


@pytest.mark.parametrize("rebuild", ["os.replace(sys.argv[2], sys.argv[1])", "shutil.copy(sys.argv[2], sys.argv[1])"])
def test_a_rebuilt_path_gives_the_new_model(library, negation, tmp_path, rebuild):
    for name, source in (("model.so", library), ("new.so", negation)):
        (tmp_path / name).write_bytes(source.read_bytes())
    python(
        LOADED
        + f"""
    import shutil

    run(model)
    {rebuild}
    model = relay_onnx.load(sys.argv[1])
    assert model.run({{"x": [1, 2]}})[0].tolist() == [-1, -2]
    """,
        tmp_path / "model.so",
        tmp_path / "new.so",
    )


def test_damaged_models_give_a_result_or_an_error():
    count, compiled = (600, 6) if installed_dialect() == "relax" else (60, 3)  # importing is the same on both
    said = python(
        f"from tests.runtime.mutations import main; main(0, {count}, {compiled})", cwd=Path(__file__).parents[2]
    )
    outcomes = collections.Counter(line.split()[1] for line in said.splitlines())
    assert outcomes.total() == count and min(outcomes["refused"], outcomes["imported"]) > count / 6 and outcomes["ran"]


def test_the_thread_pool_under_contention(tmp_path):
    options = ["-O2", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-pthread"]
    source = Path(__file__).with_name("pool_stress.c")
    subprocess.run(["cc", *options, f"-I{linking.NATIVE / 'library'}", source, "-o", tmp_path / "stress"], check=True)
    subprocess.run([tmp_path / "stress"], check=True, timeout=240)
