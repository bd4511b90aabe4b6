"""Cleanup: plan, save for undo, apply, weigh."""
