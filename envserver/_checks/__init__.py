"""The tests that `envserver check` puts an inference server through."""
