"""The IPython extension: magics, and hooks around every cell."""
