"""Run the model's own Python, with autograd, over the same sharded state and buckets as a graph."""
