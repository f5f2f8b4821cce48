"""Values that follow the step, and the steps at which masks are updated."""
