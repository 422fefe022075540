"""Experiments and flags, read and checked before any model is loaded."""
