"""The tests, and the tools that turn their results into the operator matrix."""
