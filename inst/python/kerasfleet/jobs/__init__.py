"""A fit, an evaluation or a prediction: epochs, callbacks and resuming."""
