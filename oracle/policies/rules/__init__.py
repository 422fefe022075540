"""The exact judges: forbidden strings, quotations, patterns and tool calls."""
