"""Decides what crosses from the policy's sandbox to a fresh one, for `Runtime.copy_from`."""
