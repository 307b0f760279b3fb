"""Keeping a trainer alive: hosts, watchdog, diagnosis and remedies."""
