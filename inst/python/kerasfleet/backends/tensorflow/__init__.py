"""The TensorFlow backend: `session.py` traces steps, and `running/replicas.py` runs them."""
