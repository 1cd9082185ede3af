"""The processes in which plain reward functions run."""
