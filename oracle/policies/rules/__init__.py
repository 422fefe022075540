"""Rules that need no model: forbidden strings, quotations, patterns and tool calls."""
