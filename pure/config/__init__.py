"""The settings of a sparse run: how they are spelled, and which of them go together."""
