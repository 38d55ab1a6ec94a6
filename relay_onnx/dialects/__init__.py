"""A core graph as a module of Relay or of Relax, and the way from such a module to a model."""
