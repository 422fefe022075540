"""Judges: the exact rule, and the cascade of models with its default texts."""
