"""The `verifiers` taskset and harness, which load without that library, and what serves a package for 0.1.x."""
