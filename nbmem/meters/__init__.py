"""Numbers about the process and its devices. Nothing here looks at a user object."""
