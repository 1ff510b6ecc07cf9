"""Evaluation on the test split: the command, its metrics and its report."""
