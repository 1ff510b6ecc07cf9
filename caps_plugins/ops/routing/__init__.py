"""Routing by agreement. `loop.py` contains the algorithm, and each backend supplies its passes."""
