"""The Chamfer distance and its nearest-neighbor search."""
