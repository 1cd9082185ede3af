"""Holds the supervisor, the first process of a bubblewrap or Docker sandbox, and the worker's client for it."""
