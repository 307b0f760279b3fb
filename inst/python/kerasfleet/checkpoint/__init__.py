"""Checkpoints: what they hold, their file format, and their folder."""
