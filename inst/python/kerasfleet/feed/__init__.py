"""Batches in shared memory, and their queue in the trainer."""
