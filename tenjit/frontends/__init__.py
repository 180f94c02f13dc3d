"""Source graphs to `tj`."""
