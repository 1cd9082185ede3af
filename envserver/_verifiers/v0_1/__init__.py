"""Serves a package written for `verifiers` 0.1.x, inside the worker."""
