"""The trainer: runs a program on the devices. Imports TensorFlow, never Keras."""
