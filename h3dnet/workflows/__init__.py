"""One module per command, and their common helpers."""
