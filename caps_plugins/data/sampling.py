"""Deterministic sampling of mesh surfaces and scan rows."""

from functools import lru_cache

import numpy as np

from caps_plugins.ops.cpu.jit import inlined, kernel

Vector = tuple[float, float, float]


def sample_surface(
    vertices: np.ndarray, faces: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample points uniformly by area from a triangle mesh.

    Args:
        vertices: `[V, 3]` positions.
        faces: `[F, 3]` vertex indices. They are not bounds-checked; `read_points` validates them.
        count: The number of points.

    Returns:
        The float64 points, `[count, 3]`, and the unit normals of their faces, `[count, 3]`.
    """
    areas = np.empty(len(faces))
    _accumulate_areas(vertices, faces, areas)
    if not 0 < areas[-1] < np.inf:
        raise ValueError(f"its {len(faces)} faces must have an area to sample, got {areas[-1]}.")
    quantiles, u, v = _get_uniform_samples(3 * count).reshape(3, count)
    face_indices = np.searchsorted(areas, quantiles * areas[-1], side="right")
    pos, normals = np.empty((2, count, 3))
    _interpolate_points(vertices, faces, face_indices, u, v, pos, normals)
    return pos, normals


def select_scattered_rows(total: int, count: int) -> np.ndarray:
    """Return one index from each of `count` equal strata of `range(total)`, or all if fewer.

    Evenly spaced indices would alias with a scan's lines, and could all lie in one column.
    """
    if total <= count:
        return np.arange(total)
    bounds = np.arange(0, (count + 1) * total, total) // count
    return bounds[:-1] + (_get_uniform_samples(count) * (bounds[1:] - bounds[:-1])).astype(np.int64)


@lru_cache(maxsize=4)
def _get_uniform_samples(count: int) -> np.ndarray:
    return np.random.default_rng(0).random(count)


@inlined
def _get_edge(vertices: np.ndarray, start: int, end: int) -> Vector:
    return (
        np.float64(vertices[end, 0]) - vertices[start, 0],
        np.float64(vertices[end, 1]) - vertices[start, 1],
        np.float64(vertices[end, 2]) - vertices[start, 2],
    )


@inlined
def _get_triangle(vertices: np.ndarray, face: np.ndarray) -> tuple[Vector, Vector, Vector, float]:
    """Return two edges of a face, their cross product, and its length."""
    a, b = _get_edge(vertices, face[0], face[1]), _get_edge(vertices, face[0], face[2])
    x, y, z = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    return a, b, (x, y, z), np.sqrt(x * x + y * y + z * z)


@kernel
def _accumulate_areas(vertices: np.ndarray, faces: np.ndarray, areas: np.ndarray) -> None:
    total = 0.0
    for index in range(len(faces)):
        total += _get_triangle(vertices, faces[index])[3]
        areas[index] = total


@kernel
def _interpolate_points(
    vertices: np.ndarray,
    faces: np.ndarray,
    face_indices: np.ndarray,
    u: np.ndarray,
    v: np.ndarray,
    pos: np.ndarray,
    normals: np.ndarray,
) -> None:
    for row in range(len(face_indices)):
        face = faces[face_indices[row]]
        first_edge, second_edge, normal, length = _get_triangle(vertices, face)
        # The far half of the parallelogram folds back onto the triangle.
        s, t = (u[row], v[row]) if u[row] + v[row] <= 1 else (1 - u[row], 1 - v[row])
        for axis in range(3):
            pos[row, axis] = vertices[face[0], axis] + s * first_edge[axis] + t * second_edge[axis]
            normals[row, axis] = normal[axis] / length
