"""What `import onnxruntime` finds under `relay-onnx exec`. It puts `relay_onnx.ort` in its own place."""

import sys

import relay_onnx.ort

del sys.modules[__name__]
relay_onnx.ort.install()
