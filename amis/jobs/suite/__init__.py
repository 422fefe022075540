"""Regression suites, which `amis export` writes and `amis run` takes."""
