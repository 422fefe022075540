"""Token ids in, next-token distributions out. Each engine imports its own heavy libraries."""
