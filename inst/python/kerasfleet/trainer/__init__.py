"""The trainer's command loop, for any backend."""
