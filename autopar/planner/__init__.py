"""Choices that are made by running the passes several times and comparing predictions."""
