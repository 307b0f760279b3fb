"""Traces a model's step, with hooks in Keras, and exports it."""
