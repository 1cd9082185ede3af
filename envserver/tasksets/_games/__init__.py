"""Helpers of the game and puzzle tasksets."""
