"""Submits steps, takes snapshots and restarts the trainer."""
