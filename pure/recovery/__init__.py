"""The formulas and decisions of ``recover``."""
