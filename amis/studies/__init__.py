"""Work on top of runs: sweeps, tuning, comparing, checking and the gate."""
