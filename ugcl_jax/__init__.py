"""Continual learning on graphs in JAX."""
