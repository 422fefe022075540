"""The parts of a promptfoo project, read as promptfoo reads them, except that no code is ever run."""
