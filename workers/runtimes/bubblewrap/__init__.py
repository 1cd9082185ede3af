"""The `sandbox` runtime, which isolates commands with bubblewrap."""
