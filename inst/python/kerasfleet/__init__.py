"""The core of kerasfleet: Keras fits on several devices that never call back into R."""
