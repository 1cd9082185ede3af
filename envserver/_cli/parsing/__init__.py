"""Reads a command's options from flags, variables and TOML files, and prints their help."""
