"""The processes of `envserver serve` and `envserver worker`: start-up, the worker pool and signals."""
