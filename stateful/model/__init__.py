"""What a model has: its parameters' names, roles and axes, the filters that choose among them, and the report."""
