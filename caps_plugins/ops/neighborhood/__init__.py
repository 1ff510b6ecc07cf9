"""Sampling, neighbor search and pooling for hierarchical point networks."""
