"""What the tasksets for other projects' environments share."""
