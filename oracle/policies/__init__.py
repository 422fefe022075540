"""What counts as a violation: rules that read the text, and judges."""
