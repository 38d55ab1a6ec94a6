"""The demo, and measurements of speed and accuracy on real models."""
