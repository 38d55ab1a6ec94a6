"""Which release of the oracle is installed."""

import onnxruntime

IS_OLD_ONNXRUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 23)
"""The last one for Python 3.10 has faults that later ones have mended."""
