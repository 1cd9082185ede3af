"""Runs commands in sandboxes: holds the `Runtime` interface, the pool and each runtime. Private."""
