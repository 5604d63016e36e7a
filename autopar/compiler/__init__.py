"""From a model and a strategy to executables that all ranks agree on."""
