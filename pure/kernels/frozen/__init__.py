"""Layers that are packed once, for inference: their format, what they compute, and which form each takes."""
