"""Everything that can be done to a Value. Capitals are bare primitives; the functions check their operands."""

# ruff: noqa: F403
from relay_onnx.core.graph import OPERATIONS
from relay_onnx.core.ops.attention import *
from relay_onnx.core.ops.blockwise import *
from relay_onnx.core.ops.checks import *
from relay_onnx.core.ops.control import *
from relay_onnx.core.ops.elementwise import *
from relay_onnx.core.ops.emulated import convert as convert
from relay_onnx.core.ops.half_products import *
from relay_onnx.core.ops.indexing import *
from relay_onnx.core.ops.linalg import *
from relay_onnx.core.ops.lookup import *
from relay_onnx.core.ops.loops import *
from relay_onnx.core.ops.matching import *
from relay_onnx.core.ops.nn import *
from relay_onnx.core.ops.quantized import *
from relay_onnx.core.ops.ranking import *
from relay_onnx.core.ops.reductions import *
from relay_onnx.core.ops.resize import *
from relay_onnx.core.ops.shape import *
from relay_onnx.core.ops.strings import *
from relay_onnx.core.ops.suppression import *
from relay_onnx.core.ops.trees import *
from relay_onnx.core.ops.windows import *

OPERATIONS.update({name: function for name, function in globals().items() if callable(function)})
