"""Runs an environment's own loop, on a Python that has `verifiers` 0.4 and may lack envserver's dependencies."""
