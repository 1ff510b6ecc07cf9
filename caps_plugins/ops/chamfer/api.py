"""The Chamfer distance, with PyTorch3D's arguments and results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.checks import check_choice, check_floating, check_integral, check_shape
from caps_plugins.ops.backends import BACKENDS, choose_backend, is_readable
from caps_plugins.ops.chamfer.custom_op import check_lengths, find_nearest
from caps_plugins.ops.chamfer.reference import make_valid_mask
from caps_plugins.ops.precision import get_accumulation_dtype


class _Clouds(NamedTuple):
    points: Tensor  # [B, P, D]
    lengths: Tensor  # [B]
    normals: Tensor | None
    valid_mask: Tensor | None  # [B, P], or None if nothing is padded

    def zero_padding(self, values: Tensor) -> Tensor:
        """Zero the padding of `[B, P, ...]`, which may contain any value, including NaN."""
        if self.valid_mask is None:
            return values
        return torch.where(
            self.valid_mask if values.dim() == 2 else self.valid_mask[..., None], values, 0
        )


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
    *,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Return the distance from each point to the other cloud, both ways (PointCaps, Eq. 8).

    Unlike PyTorch3D, this rejects an empty cloud, and a point that is not finite gives NaN.

    Args:
        x: `[B, P, D]`, padded, or PyTorch3D's `Pointclouds`, which brings lengths and normals.
        y: `[B, Q, D]`, padded, or a `Pointclouds`.
        x_lengths: `[B]`, valid points in each cloud. On a GPU, leave it on the CPU to avoid a sync.
        y_lengths: `[B]`, the same for `y`.
        x_normals: `[B, P, D]`. They are compared if both sides have them.
        y_normals: `[B, Q, D]`.
        weights: `[B]`, not negative.
        batch_reduction: `"mean"`, `"sum"` or `None`.
        point_reduction: `"mean"`, `"sum"`, `"max"` (the Hausdorff distance) or `None`.
        norm: 2 for squared Euclidean distances, 1 for Manhattan ones.
        single_directional: Measure from `x` to `y` only.
        abs_cosine: Count opposite normals as equal.
        backend: `"auto"`, `"torch"`, `"chunked"`, `"numba"`, `"triton"`, or `"pytorch3d"` to call
            PyTorch3D itself.

    Returns:
        `(loss, loss_normals)`, in float32 or wider. `loss_normals` is `None` without normals,
        except that, as in PyTorch3D, it is zero when all `weights` are.
        With no point reduction and both directions, each is a pair, `[B, P]` and `[B, Q]`.
    """
    check_choice("backend", backend, (*BACKENDS, "pytorch3d"))
    first, second = (
        _wrap_clouds("x", x, x_lengths, x_normals),
        _wrap_clouds("y", y, y_lengths, y_normals),
    )
    _check_pair(first, second, batch_reduction, point_reduction, norm)
    dtype = get_accumulation_dtype(torch.promote_types(first.points.dtype, second.points.dtype))
    first, second = (c._replace(points=c.points.to(dtype)) for c in (first, second))
    has_zero_weights = False
    if weights is not None:
        check_shape("weights", weights, "B", B=first.points.shape[0])
        has_zero_weights = is_readable(weights) and not weights.any()
        weights = _check_weights(weights, first.points)

    if backend == "pytorch3d":
        return _import_pytorch3d_chamfer()(
            *(first.points, second.points, first.lengths, second.lengths),
            *(first.normals, second.normals, weights, batch_reduction, point_reduction),
            *(norm, single_directional, abs_cosine),
        )

    cloud_count, point_count, coordinates = first.points.shape
    backend = choose_backend(
        backend,
        "x",
        first.points,
        op="chamfer_distance",
        element_count=cloud_count * point_count * second.points.shape[1],
        coordinates=coordinates,
        norm=norm,
    )
    x_to_y, y_to_x = find_nearest(
        first.points, second.points, first.lengths, second.lengths, norm, backend
    )
    sides = [(first, second, x_to_y), (second, first, y_to_x)][: 1 if single_directional else 2]

    def reduce(terms: list[Tensor]) -> Any:
        return _reduce(
            terms, [side[0] for side in sides], weights, point_reduction, batch_reduction
        )

    loss = reduce([_compute_point_distances(*side, norm) for side in sides])
    if first.normals is None or second.normals is None:
        return loss, loss if has_zero_weights else None
    return loss, reduce([_compute_normal_distances(*side, abs_cosine) for side in sides])


def _gather_points(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))


def _compute_point_distances(source: _Clouds, target: _Clouds, index: Tensor, norm: int) -> Tensor:
    differences = source.zero_padding(source.points - _gather_points(target.points, index))
    # No search selects a point that is not finite, so it would go unnoticed. This is 0 or NaN.
    nan_flag = (0 * target.zero_padding(target.points.detach())).sum(dim=(1, 2))
    return (differences.square() if norm == 2 else differences.abs()).sum(dim=2) + nan_flag[:, None]


def _compute_normal_distances(
    source: _Clouds, target: _Clouds, index: Tensor, abs_cosine: bool
) -> Tensor:
    assert source.normals is not None
    assert target.normals is not None
    source_normals = source.zero_padding(source.normals).to(source.points)
    target_normals = source.zero_padding(_gather_points(target.normals, index)).to(source.points)
    cosine = functional.cosine_similarity(source_normals, target_normals, dim=2, eps=1e-6)
    return 1 - (cosine.abs() if abs_cosine else cosine)


def _reduce(
    terms: list[Tensor],
    sources: list[_Clouds],
    weights: Tensor | None,
    point_reduction: str | None,
    batch_reduction: str | None,
) -> Any:
    """Reduce one `[B, P]` for each direction."""
    terms = [source.zero_padding(term) for term, source in zip(terms, sources, strict=True)]
    if weights is not None:
        terms = [term * weights[:, None] for term in terms]
    if point_reduction is None:
        return terms[0] if len(terms) == 1 else tuple(terms)
    if point_reduction == "max":
        per_cloud = torch.stack([term.max(dim=1).values for term in terms]).amax(dim=0)
    else:
        totals = [term.sum(dim=1) for term in terms]
        if point_reduction == "mean":
            totals = [total / source.lengths for total, source in zip(totals, sources, strict=True)]
        per_cloud = sum(totals[1:], totals[0])
    if batch_reduction is None:
        return per_cloud
    if batch_reduction == "sum":
        return per_cloud.sum()
    if weights is None:
        return per_cloud.mean()
    return per_cloud.sum() / torch.where(weights.any(), weights.sum(), 1)


def _wrap_clouds(name: str, points: Any, lengths: Tensor | None, normals: Tensor | None) -> _Clouds:
    if hasattr(points, "points_padded"):  # Pointclouds, without importing PyTorch3D.
        lengths, normals = points.num_points_per_cloud(), points.normals_padded()
        points = points.points_padded()
    if not isinstance(points, Tensor):
        raise ValueError(f"{name} must be a tensor or a Pointclouds, got {type(points).__name__}.")
    check_shape(name, points, "B P D")
    check_floating(name, points)
    clouds, padded, dim = points.shape
    if 0 in (clouds, padded, dim):
        raise ValueError(
            f"{name} is empty, with shape {list(points.shape)}, but a Chamfer distance needs at"
            " least 1 point in each cloud. Leave empty clouds out."
        )
    if normals is not None:
        check_shape(f"{name}_normals", normals, "B P D", B=clouds, P=padded)
    if lengths is None:
        return _Clouds(points, points.new_full((clouds,), padded, dtype=torch.int64), normals, None)
    check_shape(f"{name}_lengths", lengths, "B", B=clouds)
    check_integral(f"{name}_lengths", lengths)
    if is_readable(lengths):
        check_lengths(name, lengths, padded)
    lengths = lengths.to(points.device, torch.int64, non_blocking=points.is_cuda)
    return _Clouds(points, lengths, normals, make_valid_mask(points, lengths))


def _check_pair(
    x: _Clouds, y: _Clouds, batch_reduction: str | None, point_reduction: str | None, norm: int
) -> None:
    check_shape("y", y.points, "B Q D", B=x.points.shape[0], D=x.points.shape[2])
    if x.points.device != y.points.device:
        raise ValueError(
            f"y must be on {x.points.device}, as x is, got {y.points.device}. Move it."
        )
    check_choice("batch_reduction", batch_reduction, ("mean", "sum", None))
    check_choice("point_reduction", point_reduction, ("mean", "sum", "max", None))
    check_choice("norm", norm, (1, 2))
    if point_reduction is None and batch_reduction is not None:
        raise ValueError(
            f"point_reduction=None needs batch_reduction=None too, got {batch_reduction!r}."
        )
    if point_reduction == "max" and x.normals is not None and y.normals is not None:
        raise ValueError(
            "point_reduction='max' takes no normals. Drop them, or use 'mean' or 'sum'."
        )


def _check_weights(weights: Tensor, points: Tensor) -> Tensor:
    if is_readable(weights) and not (weights >= 0).all():
        raise ValueError(f"weights must be 0 or more, got {weights.min().item()}.")
    return weights.to(points)


def _import_pytorch3d_chamfer() -> Any:
    try:
        from pytorch3d.loss import chamfer_distance
    except ImportError as error:
        raise ImportError(
            f"backend='pytorch3d' needs PyTorch3D, which did not load ({error}). Follow its"
            " INSTALL.md (github.com/facebookresearch/pytorch3d), or pass backend='auto',"
            " which gives the same values."
        ) from error
    return chamfer_distance
