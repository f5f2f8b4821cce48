"""What a parameter is for, and whether it should be pruned."""
