"""Prepares repositories and reads test logs, for the SWE tasksets."""
