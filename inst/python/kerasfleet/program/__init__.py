"""A Keras model's state, layout, logs and steps, for any backend."""
