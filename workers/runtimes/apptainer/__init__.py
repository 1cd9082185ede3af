"""Runs sandboxes as Apptainer containers."""
