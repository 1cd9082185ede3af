"""Runtimes that reach their sandbox through one command's standard streams."""
