"""Reads a reply's final answer, and compares it with the gold answer."""
