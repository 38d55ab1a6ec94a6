"""Which nodes share a kernel, and which values share memory."""
