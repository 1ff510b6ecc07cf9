"""The checkpoint and export formats, and loading them."""
