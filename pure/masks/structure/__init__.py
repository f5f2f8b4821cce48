"""Which weights are ranked together, or pruned together."""
