"""Exact selection, and the masks, patterns and budgets that are built on it."""
