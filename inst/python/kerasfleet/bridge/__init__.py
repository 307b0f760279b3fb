"""What R calls: a run, its report, and questions about a model."""
