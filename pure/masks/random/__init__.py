"""Random scores that follow from a seed, a step and a name."""
