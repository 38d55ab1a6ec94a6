"""`python -m relay_onnx`, which is `relay-onnx`."""

import sys

from relay_onnx.cli import main

sys.exit(main())
