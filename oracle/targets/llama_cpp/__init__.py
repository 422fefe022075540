"""Runs a GGUF model on llama.cpp's server: one that is running, or one that amis starts."""
