"""Other projects' environments, run unchanged. `python -m benchmarks.published` prints the table."""
