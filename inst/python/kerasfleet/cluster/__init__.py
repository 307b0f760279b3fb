"""Several sessions that train one model: who they are, and how they agree."""
