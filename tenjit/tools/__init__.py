"""Tools that look into a compilation: `check` and `explain`."""
