"""What differs between TensorFlow and JAX: tracing a step, and running it."""
