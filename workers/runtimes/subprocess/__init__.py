"""The `subprocess` runtime, which runs commands on the worker's host with no isolation."""
