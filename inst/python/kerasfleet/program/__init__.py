"""Tracing a model into a program, and its state. The only code that knows Keras."""
