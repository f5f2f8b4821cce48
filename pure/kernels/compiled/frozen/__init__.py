"""The compiled form of frozen layers."""
