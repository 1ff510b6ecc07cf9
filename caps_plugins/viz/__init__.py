"""Figures. They use Matplotlib's `Figure` directly, so they need no display or global state."""
