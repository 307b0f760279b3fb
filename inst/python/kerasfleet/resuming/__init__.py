"""Writes the checkpoints of a fit, and resumes from them. `checkpoint/` has their format."""
