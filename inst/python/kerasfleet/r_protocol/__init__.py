"""What R and the core say to each other: a run's settings, its requests and its errors."""
