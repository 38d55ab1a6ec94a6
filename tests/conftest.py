import os

from tests.support.processes import share_cores

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
share_cores()
