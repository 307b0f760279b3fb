"""The feed: batches in memory that the session writes and the trainer reads."""
