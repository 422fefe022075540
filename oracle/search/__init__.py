"""Looks for a violating reply on one case's tree, within budgets, and reads the verdict off that tree."""
