"""For each kind of device, a table from composites to kernels, and the kernels."""
