"""Content fingerprints: float32 vectors that are within `TOLERANCE` for copies of one sample.

Checkpoints store them, so a change to their definition invalidates every recorded split.
"""

from hashlib import sha256

import numpy as np

from caps_plugins.io import PointCloud

TOLERANCE = 5e-4  # On each component. It covers the rounding of coordinates in a text export.
_CHUNK_SIZE = 2**18
_FREQUENCIES = 2 * np.random.RandomState(0).normal(size=(3, 7))  # RandomState's stream is frozen.


def compute_cloud_fingerprint(cloud: PointCloud) -> np.ndarray:
    """Return `[8]`: the log of the RMS radius, and 7 mean Fourier features of the points.

    The result does not depend on the file format, the point order or the origin.
    """
    pos = cloud.pos
    if cloud.faces is not None:  # STL repeats a vertex for each of its faces.
        x, y, z = (pos - pos[0]).astype(np.float64).T
        pos = pos[np.unique(x + np.e * y + np.pi * z, return_index=True)[1]]
    center = pos.mean(axis=0, dtype=np.float64)
    chunks = np.split(pos, range(_CHUNK_SIZE, len(pos), _CHUNK_SIZE))
    radius = np.sqrt(sum(np.square(chunk - center).sum() for chunk in chunks) / len(pos)) or 1.0
    feature_sums = np.zeros(7)
    for chunk in chunks:
        angles = (chunk - center) @ (_FREQUENCIES / radius) + np.arange(7)
        feature_sums += np.cos(angles, dtype=np.float32).sum(axis=0, dtype=np.float64)
    return np.array([np.log(radius), *feature_sums / len(pos)], np.float32)


def compute_image_fingerprint(pixels: np.ndarray) -> np.ndarray:
    """Return `[3]`: a 72-bit hash of decoded `pixels`, as integers that are exact in float32."""
    digest = sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
    return (np.frombuffer(digest, "<u4", count=3) >> 8).astype(np.float32)


def hash_to_uniform(fingerprints: np.ndarray) -> np.ndarray:
    """Map `[N, D]` fingerprints to `[N, 3]` pseudorandom values in `[0, 1)`.

    Quantizing first makes the values independent of floating-point differences between machines.
    """
    rows = np.round(fingerprints.astype(np.float64) / (10 * TOLERANCE)).astype("<i8")
    digests = b"".join(sha256(row.tobytes()).digest() for row in rows)
    return np.frombuffer(digests, "<u4").reshape(-1, 8)[:, :3] / 2**32


def find_matches(fingerprints: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask, `[N]`, of the `[N, D]` fingerprints that match a row of `references`."""
    from scipy.spatial import KDTree

    distances, _ = KDTree(references).query(fingerprints, p=np.inf, distance_upper_bound=TOLERANCE)
    return np.isfinite(distances)


def group_duplicates(fingerprints: np.ndarray, object_ids: np.ndarray) -> np.ndarray:
    """Return a group index, `[N]`, that joins samples with matching fingerprints or object IDs."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    contents, content_ids = np.unique(fingerprints, axis=0, return_inverse=True)
    content_pairs = KDTree(contents).query_pairs(TOLERANCE, p=np.inf, output_type="ndarray")
    # The nodes are the distinct contents, followed by the objects.
    edges = np.vstack([content_pairs, np.column_stack([content_ids, len(contents) + object_ids])])
    node_count = int(edges.max()) + 1
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1][content_ids]
