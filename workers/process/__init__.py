"""The worker process's shell: its links to the broker and to its parent, and its health."""
