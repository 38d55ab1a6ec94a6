"""Which releases of onnx and onnxruntime are installed."""

import onnx
import onnxruntime
import pytest

from relay_onnx.testing.oracle import by_name, run_reference

IS_OLD_ONNXRUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 23)
"""The last one for Python 3.10 has faults that later ones have mended."""

needs_new_onnxruntime = pytest.mark.skipif(IS_OLD_ONNXRUNTIME, reason="this onnxruntime lacks it, or gets it wrong")


def expected_if_old(model, datasets):
    """For `expected=`: the answers of onnx's evaluator in place of the old onnxruntime's, and otherwise None."""
    return [run_reference(model, by_name(model, inputs)) for inputs in datasets] if IS_OLD_ONNXRUNTIME else None


def require_opset(opset):
    """The importer refuses an opset that the installed onnx lacks, as the last one for Python 3.10 does 29."""
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"onnx {onnx.__version__} does not have opset {opset}", allow_module_level=True)
