"""Serves a package written for `verifiers` 0.4. This folder runs in the worker, and `host` in its child process."""
