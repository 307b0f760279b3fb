"""The JAX backend: `session.py` exports steps, and `running/replicas.py` runs them."""
