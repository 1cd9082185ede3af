"""Runs a request from setup to teardown, and owns each rollout's resources."""
