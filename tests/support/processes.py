"""Settings for test processes that run side by side."""

import os


def share_cores():
    """Keep kernels parallel, but stop idle threads from spinning on a core that another process needs."""
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
