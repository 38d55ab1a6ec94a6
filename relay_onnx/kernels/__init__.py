"""Core graphs to TIR: which nodes share a kernel, and the code of each kernel."""
