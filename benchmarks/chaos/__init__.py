"""Sandboxed rollouts for several trainers while every part fails in turn: `python -m benchmarks.chaos`."""
