"""The data that every other folder shares: cases, transcripts, results and settings."""
