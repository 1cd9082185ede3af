"""Helpers of the tool-use tasksets."""
