"""Generated graphs, compiled and compared with onnxruntime. See docs/testing.md."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
