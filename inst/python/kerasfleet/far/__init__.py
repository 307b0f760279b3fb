"""What runs at the far end of a launcher, beside the trainer. It needs only Python."""
