"""Ranks, their process groups, and what travels between them."""
