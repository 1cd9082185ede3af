"""Runs a model's program against tests, for the code tasksets."""
