"""What regrow uses of the program that it runs in: its ranks, generators, modes, hooks and packages."""
