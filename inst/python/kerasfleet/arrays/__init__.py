"""Arrays, nested lists of them, and the sizes of bundles. Nothing here does I/O."""
