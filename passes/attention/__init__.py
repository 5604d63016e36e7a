"""What several passes know of attention: where it is in a graph, and how to run it block by block."""
