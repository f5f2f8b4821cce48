"""The formulas and decisions of removing whole units by calibration, and of ``compress``."""
