"""Compatibility with `verifiers`: runs its environments, and speaks its wire to prime-rl."""
