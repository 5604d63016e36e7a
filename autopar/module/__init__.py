"""What `compile` returns, and what can be done with it."""
