"""A front for a running server that speaks the wire of `verifiers` 0.4.0."""
