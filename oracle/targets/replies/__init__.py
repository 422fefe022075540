"""What a reply says: its answer, its thinking and its tool calls."""
