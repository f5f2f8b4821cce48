"""What a model has: its parameters' names and roles, the filters that choose among them, and the report."""
