"""What happens around every cell: its change, peak and time, and what it made, used and deleted."""
