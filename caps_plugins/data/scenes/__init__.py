"""Scans with a label per point: reading, voxel sampling, geometric features and tiles."""
