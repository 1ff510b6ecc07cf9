"""Prediction and visualization on files."""
