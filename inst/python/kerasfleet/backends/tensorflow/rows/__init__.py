"""Which parts of a step may be split by rows, and what happens to the others."""
