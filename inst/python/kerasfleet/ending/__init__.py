"""How a run ends, whatever ends it: with the work kept, and all workers at one step."""
