"""From batches as users write them to the arrays that a model takes."""
