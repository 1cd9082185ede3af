"""Time limits that count only the time of the code that they limit."""
