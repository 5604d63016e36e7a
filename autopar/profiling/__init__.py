"""`model.profile()`: real steps beside their prediction."""
