"""Sees the end of RAM coming while a cell runs: warns, stops the cell, and keeps a crash record."""
