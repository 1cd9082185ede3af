"""The `docker` runtime, which runs each sandbox as a container."""
