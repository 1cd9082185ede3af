"""Plans an evaluation, sums it up, and saves and reads runs."""
