"""Runs an exported step on the trainer's devices."""
