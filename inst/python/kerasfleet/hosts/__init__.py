"""The places where a trainer can run, the choice among them, and what with_fleet() keeps."""
