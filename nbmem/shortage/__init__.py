"""After an out-of-memory error: what was asked for, why it did not fit, and what would help."""
