"""What the session and the trainer say to each other, and how those messages travel."""
