"""The run folder and its journal, which are the truth about a run."""
