"""Gradient descent: optimisers, the stopping rule and the loop."""
