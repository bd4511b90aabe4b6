"""What torch, NumPy and IPython hide from the garbage collector. Private attributes stay in here."""
