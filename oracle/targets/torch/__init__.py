"""Runs a model in this process, on the tuned path or on the plain forward pass."""
