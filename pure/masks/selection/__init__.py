"""Find the best scores, exactly, in tensors of any size."""
