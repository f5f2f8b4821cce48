"""Layers that store only their kept weights, and converting to and from them."""
