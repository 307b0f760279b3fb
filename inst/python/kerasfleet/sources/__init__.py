"""Adapters that turn each kind of data into a stream of batches."""
