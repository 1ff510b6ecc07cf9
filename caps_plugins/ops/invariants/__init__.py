"""Point and edge features that do not change under rotation or reflection."""
