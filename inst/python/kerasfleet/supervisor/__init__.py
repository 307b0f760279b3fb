"""Keeping a trainer alive: the watchdog, diagnoses, remedies and the replay log."""
