"""CUDA, checked in three tiers: compiled by nvcc, emulated on the CPU, and run on a GPU from a bundle."""
