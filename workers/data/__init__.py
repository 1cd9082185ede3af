"""Reads rows from files and from the Hugging Face hub, and turns them into tasks. Private."""
