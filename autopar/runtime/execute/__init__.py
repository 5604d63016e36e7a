"""Emitted graphs, and what they call as they run."""
