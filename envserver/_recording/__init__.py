"""Saves what trainers get: on the server with `serve --record`, or in the trainer with `save_rollouts`."""
