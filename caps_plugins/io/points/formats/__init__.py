"""One reader per point file format."""
