"""Registers the metrics."""

import caps_plugins.engine.evaluation.metrics  # noqa: F401
