"""Pack prebuilt libraries, their answers, the runtime and one script, for a machine with a GPU and no network."""

import argparse
import importlib.metadata
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import relay_onnx
from benchmarks.models import model_path, sample_inputs, tolerance
from relay_onnx.testing import comparison
from relay_onnx.testing.oracle import OnnxRuntime
from tests.support.recording import covering, recorded

MAX_BYTES = 60 << 20
VARIANTS = {
    "batch-1": {},
    "open": {"is_open": True},
    "batch-32": {"batch": 32},
    "float16": {"precision": "float16"},
}
TIMED = {
    "vit": ("batch-1", "float16"),  # its export has fixed sizes inside
    "resnet50": tuple(VARIANTS),
    "mobilenetv2": tuple(VARIANTS),
    "minilm": tuple(VARIANTS),
}
_PACKAGES = ("ml_dtypes", "numpy")
_THIS_PYTHON = "{}.{}".format(*sys.version_info)
_LARGE = 4096
_PERIOD = 1021  # a prime, so that the rows of a matrix differ


def add_case(folder, number, check, target):
    warnings.simplefilter("ignore")
    model = relay_onnx.compile(onnx.load_from_string(check.model), target, **check.options)
    names = [port.name for port in model.inputs]
    datasets = [(dict(zip(names, inputs, strict=True)), outputs) for inputs, outputs in check.datasets]
    fields = {name: getattr(check, name) for name in ("name", "operators", "oracle", "rtol", "atol")}
    library = _exported(model, folder / "cases" / f"{number:03}.so")
    library.with_suffix(".pickle").write_bytes(pickle.dumps(fields | {"datasets": datasets}))


def add_timed(folder, name, variant, source, feeds, target, *, batch=1, is_open=False, precision="float32"):
    """`feeds` are one item of the batch. This replaces the large weights of `source`."""
    _make_periodic(source)
    shape = {key: (batch, *x.shape[1:]) for key, x in feeds.items()}
    if is_open:
        shape = {key: ("batch", 3, "h", "w") if len(sizes) == 4 else ("batch", "n") for key, sizes in shape.items()}
    model = relay_onnx.compile(source, target, shape=shape, precision=precision)
    library = _exported(model, folder / "timed" / f"{name}-{variant}.so")
    fields = {"model": name, "variant": variant, "batch": batch, "precision": precision, "feeds": feeds}
    fields |= {"expected": OnnxRuntime(source).run(feeds), "tolerance": tolerance(name, precision)}
    library.with_suffix(".pickle").write_bytes(pickle.dumps(fields))


def _add_real_model(folder, name, variant, target):
    add_timed(folder, name, variant, onnx.load(model_path(name)), sample_inputs(name), target, **VARIANTS[variant])


def _exported(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    model.export(path)
    return path


def _make_periodic(model):
    """Large weights become a short run of their own values, repeated. That compresses well in any layout."""
    for number, tensor in enumerate(model.graph.initializer):
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= _LARGE:
            values = np.random.default_rng(number).choice(onnx.numpy_helper.to_array(tensor).ravel(), _PERIOD)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.resize(values - values.mean(), tensor.dims), tensor.name))


def add_runtime(folder, python=_THIS_PYTHON):
    """The script, and all that it imports."""
    packages, here = folder / "packages", Path(__file__).parent
    if python == _THIS_PYTHON:
        for name in _PACKAGES:
            _copy_installed(name, packages, _is_needed)
    else:
        pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
        options = ["--quiet", "--no-compile", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"--target={packages}", *pinned], check=True)
    ours = Path(relay_onnx.__file__).parent
    shutil.copytree(ours, packages / "relay_onnx", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(comparison.__file__, packages)  # its own package needs onnx
    shutil.copy(here / "on_gpu/peers.py", packages)
    shutil.copy(here / "on_gpu/run.py", folder)


def _is_needed(file):
    is_test = "tests" in file.parts and file.name != "_natype.py"  # numpy.testing imports that one in NumPy 2.2
    return not is_test and not {"..", "__pycache__"} & set(file.parts)


def _copy_installed(name, packages, is_wanted):
    for file in filter(is_wanted, importlib.metadata.files(name)):
        (packages / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.locate(), packages / file)


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda.bundle", description=__doc__)
    parser.add_argument("checks", type=Path, help="the folder that RELAY_TEST_RECORD has filled")
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    parser.add_argument("--target", default="cuda -arch=sm_80,sm_90")
    parser.add_argument("--python", default="3.12", help="the version on the other machine")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    checks = covering(recorded(args.checks))
    if not checks:
        parser.error(f"there are no checks in {args.checks}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        add_runtime(folder, args.python)
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            timed = [(name, variant) for name, variants in TIMED.items() for variant in variants]
            jobs = [pool.submit(_add_real_model, folder, *which, args.target) for which in timed]
            jobs += [pool.submit(add_case, folder, number, check, args.target) for number, check in enumerate(checks)]
            for job in jobs:
                job.result()
        with tarfile.open(args.archive, "w:xz", preset=3) as archive:
            archive.add(folder, "gpu-bundle")
    size = args.archive.stat().st_size
    print(f"{args.archive}: {len(checks)} cases and {len(timed)} timed libraries in {size / 2**20:.1f} MiB")
    return 0 if size <= MAX_BYTES else f"that is more than {MAX_BYTES >> 20} MiB"


if __name__ == "__main__":
    sys.exit(main())
