"""Settings for test processes that run side by side."""

import os


def share_cores():
    """Keep kernels parallel, but stop TVM's idle threads from spinning, and from all being pinned to the same cores."""
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
