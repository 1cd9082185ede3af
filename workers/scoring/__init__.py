"""Runs a taskset's rewards and metrics, in the worker or in forked grader processes."""
