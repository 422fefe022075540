"""Reads a checkpoint in Hugging Face's layout, without loading its weights."""
