"""Runs a step that was exported for one device on many. XLA divides the work."""
