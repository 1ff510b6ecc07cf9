"""Rejection of clouds that have no recognizable shape."""

import numpy as np

from caps_plugins.data.sampling import select_scattered_rows

MIN_DISTINCT_POINTS = 16
_MAX_STEP_RATIO = 1 / 16  # Of the RMS radius. It is about the point spacing at 1024 points.
_PROBE_COUNT = 1024


def check_distinct_points(points: np.ndarray) -> None:
    """Raise ValueError unless `points`, `[P, 3]`, has `MIN_DISTINCT_POINTS` different rows."""
    for rows in (select_scattered_rows(len(points), 4 * MIN_DISTINCT_POINTS), slice(None)):
        if (count := len(np.unique(points[rows], axis=0))) >= MIN_DISTINCT_POINTS:
            return
    raise ValueError(f"a cloud needs at least {MIN_DISTINCT_POINTS} distinct points, got {count}.")


def check_float32_resolution(points: np.ndarray, advice: str) -> None:
    """Raise ValueError, ending in `advice`, if float32 rounding has erased the shape of `points`.

    Args:
        points: `[P, 3]`. Coordinates that float32 cannot represent were not rounded, and pass.
        advice: A sentence that says how to avoid the rounding.
    """
    probe = points[select_scattered_rows(len(points), _PROBE_COUNT)].astype(np.float64)
    with np.errstate(over="ignore"):
        rounded = probe.astype(np.float32)
    step, radius = np.spacing(np.abs(rounded).max()), np.sqrt(probe.var(axis=0).sum())
    if np.array_equal(rounded, probe) and step > _MAX_STEP_RATIO * radius:
        raise ValueError(
            f"float32 coordinates near {np.abs(probe).max():.3g} have steps of {step:.3g}, which is"
            f" too coarse for a shape with an RMS radius of {radius:.3g}. {advice}"
        )
