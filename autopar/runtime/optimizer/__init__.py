"""The user's own optimizer on sharded state."""
