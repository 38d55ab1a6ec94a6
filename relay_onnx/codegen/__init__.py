"""A scheduled graph as TIR, and that as a library."""
