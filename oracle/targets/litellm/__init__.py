"""Targets behind LiteLLM, which writes and signs each provider's requests. amis reads the responses itself."""
