"""Write to tensors and to nested state, whole or not at all."""
