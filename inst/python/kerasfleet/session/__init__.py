"""One run as R sees it: epochs, callbacks, checkpoints and the report."""
