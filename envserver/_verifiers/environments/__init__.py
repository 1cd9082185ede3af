"""The `verifiers` taskset and harness. They load without that library, and choose `v0_1` or `v0_4`."""
