"""The tools of a leak hunt: repeated runs, line by line, scopes and marks, and budgets."""
