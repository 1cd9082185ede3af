"""Holds the time-out that the code and container tasksets give their rewards."""

NO_TIMEOUT = 7 * 24 * 3600.0
"""The time-out for a reward whose commands each have their own. A shorter one would leave a slow policy unscored."""
