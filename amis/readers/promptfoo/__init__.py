"""Reads a promptfoo project as promptfoo does, except that no code is ever run."""
