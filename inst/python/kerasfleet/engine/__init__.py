"""Runs steps on the trainer (`driver.py`), and keeps the model in step (`mirror.py`)."""
