"""Runs a model on vLLM, in this process or as a server."""
