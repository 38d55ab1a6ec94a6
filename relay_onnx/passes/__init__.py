"""Passes from one core graph to another."""
