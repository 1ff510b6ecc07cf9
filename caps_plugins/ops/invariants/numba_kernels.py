"""The invariants in one pass per cloud. `reference.py` has the formulas in tensor form.

A vector is a tuple of 3 floats, and a symmetric matrix is a tuple of its 3 rows.
"""

from typing import Any

import numpy as np

from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.invariants.reference import COMPRESSION_OFFSET, EPSILON


@inlined
def _load(values: np.ndarray, row: int) -> Any:
    return np.float64(values[row, 0]), np.float64(values[row, 1]), np.float64(values[row, 2])


@inlined
def _load_matrix(values: np.ndarray) -> Any:
    return _load(values, 0), _load(values, 1), _load(values, 2)


@inlined
def _scale(v: Any, factor: float) -> Any:
    return v[0] * factor, v[1] * factor, v[2] * factor


@inlined
def _add(u: Any, v: Any, factor: float) -> Any:
    return u[0] + v[0] * factor, u[1] + v[1] * factor, u[2] + v[2] * factor


@inlined
def _dot(u: Any, v: Any) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@inlined
def _apply(m: Any, v: Any) -> Any:
    return _dot(m[0], v), _dot(m[1], v), _dot(m[2], v)


@inlined
def _trace(m: Any, n: Any) -> float:
    return _dot(m[0], n[0]) + _dot(m[1], n[1]) + _dot(m[2], n[2])


@inlined
def _square(m: Any) -> Any:
    return _apply(m, m[0]), _apply(m, m[1]), _apply(m, m[2])


@inlined
def _scale_matrix(m: Any, factor: float) -> Any:
    return _scale(m[0], factor), _scale(m[1], factor), _scale(m[2], factor)


@inlined
def _add_outer(m: Any, v: Any) -> Any:
    return _add(m[0], v, v[0]), _add(m[1], v, v[1]), _add(m[2], v, v[2])


@inlined
def _store(destination: np.ndarray, values: Any) -> None:
    for index in range(len(values)):
        destination[index] = values[index]


@inlined
def _compress(values: np.ndarray) -> None:
    offset = values.dtype.type(COMPRESSION_OFFSET)
    for index in range(len(values)):
        values[index] /= np.sqrt(np.abs(values[index]) + offset)


@inlined
def _describe_neighborhoods(
    pos: np.ndarray, support: np.ndarray, covariances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fill the local `covariances`, and return each point's shift and relative spread."""
    count, k = support.shape
    shifts, spreads, zero = np.empty((count, 3)), np.empty(count), (0.0, 0.0, 0.0)
    for i in range(count):
        mean, c = zero, (zero, zero, zero)
        for j in support[i]:
            mean = _add(mean, _load(pos, j), 1 / k)
        for j in support[i]:
            c = _add_outer(c, _add(_load(pos, j), mean, -1.0))
        spreads[i] = (c[0][0] + c[1][1] + c[2][2]) / k + EPSILON
        _store(shifts[i], _scale(_add(mean, _load(pos, i), -1.0), 2 / np.sqrt(spreads[i])))
        for axis in range(3):
            _store(covariances[i, axis], _scale(c[axis], 2 / (k * spreads[i])))
    return shifts, spreads / spreads.mean()


@kernel
def fill_invariants(
    start: int,
    stop: int,
    positions: np.ndarray,
    supports: np.ndarray,
    graphs: np.ndarray,
    point_features: np.ndarray,
    edge_features: np.ndarray,
    covariances: np.ndarray,
) -> None:
    """Fill the three outputs of `compute_invariants` for the clouds from `start` to `stop`."""
    zero = (0.0, 0.0, 0.0)
    for cloud in range(start, stop):
        pos, graph, local = positions[cloud], graphs[cloud], covariances[cloud]
        g = (zero, zero, zero)
        for i in range(len(pos)):
            g = _add_outer(g, _load(pos, i))
        g = _scale_matrix(g, 3 / len(pos))
        g2 = _scale_matrix(_square(g), 0.5)
        shifts, spreads = _describe_neighborhoods(pos, supports[cloud], local)
        squared_length_sum = 0.0
        for i in range(len(graph)):
            for j in graph[i]:
                d = _add(_load(pos, j), _load(pos, i), -1.0)
                squared_length_sum += _dot(d, d)
        edge_scale = 1 / np.sqrt(squared_length_sum / graph.size + EPSILON)

        for i in range(len(graph)):
            p, shift, c = _load(pos, i), _load(shifts, i), _load_matrix(local[i])
            gp, g2p, cp = _apply(g, p), _apply(g2, p), _apply(c, p)
            features = (
                _trace(c, c), _trace(c, _square(c)), _trace(c, g), _trace(c, g2),
                _dot(shift, shift), _dot(shift, _apply(c, shift)), _dot(shift, p), _dot(shift, gp),
                _dot(p, p), _dot(p, gp), _dot(p, g2p), _dot(p, cp),
                _dot(cp, gp), _trace(g, g), _trace(g, g2), spreads[i],
            )  # fmt: skip
            _store(point_features[cloud, i], features)
            for rank, j in enumerate(graph[i]):
                d = _scale(_add(_load(pos, j), p, -1.0), edge_scale)
                c_j, shift_j = _load_matrix(local[j]), _load(shifts, j)
                cd, c_jd, gd = _apply(c, d), _apply(c_j, d), _apply(g, d)
                features = (
                    _dot(d, d), _dot(d, cd), _dot(d, c_jd), _dot(d, gd),
                    _dot(d, p), _dot(d, gp), _dot(d, g2p), _dot(gd, gd) / 2,
                    _dot(d, shift), _dot(d, shift_j), _dot(shift, shift_j), 2 - _trace(c, c_j),
                    _dot(cd, p), _dot(c_jd, p), _dot(cd, c_jd), _dot(cd, gd),
                )  # fmt: skip
                _store(edge_features[cloud, i, rank], features)
        _compress(point_features[cloud].reshape(-1))
        _compress(edge_features[cloud].reshape(-1))
