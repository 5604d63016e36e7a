"""This rank's part of the weights and gradients."""
