"""Grades the tasksets in which an agent works in a container."""
