"""AMIS: prompts evolve in an inner loop, and the templates that score them in an outer loop."""
