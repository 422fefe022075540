"""The work behind each command: score, campaign, sweep, tune, compare and verify."""
