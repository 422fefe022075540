"""Speed and search quality. Run with `python -m benchmarks`."""
