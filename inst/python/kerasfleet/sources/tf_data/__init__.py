"""The sources that need tf.data or its tensors. They are imported on first use."""
