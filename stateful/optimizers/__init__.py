"""``torch.optim`` classes over the pure rules."""
