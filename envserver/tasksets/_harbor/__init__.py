"""Finds and reads Harbor task folders."""
