"""Weights into a model that no rank holds whole, and out of it again."""
