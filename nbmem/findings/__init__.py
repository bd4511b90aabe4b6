"""Rules: a snapshot and the history of the cells in, findings out."""
