"""Helpers that several families of tasksets use."""
