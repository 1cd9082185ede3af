"""One agent's model calls: their limits, the policy's clock, and the record of their tokens."""
