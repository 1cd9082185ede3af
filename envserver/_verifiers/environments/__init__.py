"""Serves a package written for `verifiers` 0.1.x. Only `taskset` and `harness` load without that library."""
