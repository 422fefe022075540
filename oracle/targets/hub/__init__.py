"""A checkpoint in Hugging Face's layout, as far as it can be known without loading its weights."""
