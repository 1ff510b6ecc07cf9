"""Poses times their activations, with optional normalization."""
