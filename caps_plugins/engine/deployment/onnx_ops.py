"""ONNX translations of operators that torch's exporter lacks, or translates wrongly or slowly."""

import math
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import FLOAT, INT64, ir, opset18, script

from caps_plugins.ops.neighborhood.reference import START_DIRECTION

op: Any = opset18  # It accepts lists as constants, which its annotations omit.
Floats: Any = FLOAT[...]  # type: ignore[misc]
Ints: Any = INT64[...]  # type: ignore[misc]


def _translate_searchsorted(
    sorted_sequence: Any,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """Count the entries below each value. One operand has only one entry per cloud."""
    compare = op.LessOrEqual if right or side == "right" else op.Less
    below_mask = compare(op.Unsqueeze(sorted_sequence, [-2]), op.Unsqueeze(values, [-1]))
    dtype = TensorProto.INT32 if out_int32 else TensorProto.INT64
    return op.ReduceSum(op.Cast(below_mask, to=dtype), [-1], keepdims=0)


def _translate_stable_sort(
    self: Any, stable: bool = True, dim: int = -1, descending: bool = False
) -> Any:
    """Sort with TopK, which breaks ties by index."""
    count = op.Gather(op.Shape(self), op.Constant(value_ints=[dim]))
    return op.TopK(self, count, axis=dim, largest=descending, sorted=True)


def _translate_index_add(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    rank = len(source.shape)
    other_axes = [axis for axis in range(rank) if axis != dim % rank]
    if alpha != 1:
        source = op.Mul(source, op.CastLike(alpha, source))
    return _scatter_add(self, dim, op.Unsqueeze(index, other_axes) if other_axes else index, source)


def _translate_embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Sum bags with one scatter. torch's translation is a loop that takes quadratic time."""
    if mode != 0 or include_last_offset or padding_idx is not None:
        raise NotImplementedError("embedding_bag is translated only for mode='sum' without padding")
    rows = op.Gather(weight, indices)
    if per_sample_weights is not None:
        rows = op.Mul(rows, op.Unsqueeze(per_sample_weights, [1]))
    zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
    starts = op.Expand(zero, op.Add(op.Shape(indices), one))
    starts = op.ScatterElements(starts, offsets, op.Expand(one, op.Shape(offsets)), reduction="add")
    bag = op.Sub(op.Slice(op.CumSum(starts, zero), [0], [-1]), one)
    shape = op.Concat(op.Shape(offsets), op.Shape(weight, start=1), axis=0)
    sums = op.Expand(op.CastLike(zero, weight), shape)
    unused_outputs = [op.CastLike(bag, indices) for _ in range(3)]  # Only backward reads them.
    return _scatter_add(sums, 0, op.Unsqueeze(bag, [1]), rows), *unused_outputs


def _scatter_add(self: Any, dim: int, index: Any, source: Any) -> Any:
    """Use ScatterElements, because onnxruntime's ScatterND has a data race when it adds."""
    indices = op.Expand(index, op.Shape(source))
    return op.ScatterElements(self, indices, source, axis=dim, reduction="add")


@script()
def _select_farthest(
    columns: Floats, by_axis: Floats, ones: Floats, min_distances: Floats, last: Ints
) -> tuple[Floats, Ints]:
    """Update `min_distances`, `[B, 1, P]`, with the point `last`, `[B, 1]`, and return its argmax.

    The points are `columns`, `[B, P, 3, 1]`, and also `by_axis`, `[B, 3, P]`.
    """
    offsets = op.Sub(by_axis, op.GatherND(columns, last, batch_dims=1))
    updated = op.Min(min_distances, op.MatMul(ones, op.Mul(offsets, offsets)))
    return updated, op.ArgMax(updated, axis=2, keepdims=0)


@script()
def _sample_farthest_points(clouds: Floats, first: Ints, iteration_count: Ints) -> Ints:
    """Return `first`, `[B, 1]`, and 4 more indices into `clouds`, `[B, P, 3]`, per iteration."""
    columns = op.Unsqueeze(clouds, [3])
    by_axis = op.Transpose(clouds, perm=[0, 2, 1])  # Broadcasting along an axis of size 3 is slow.
    ones = op.Unsqueeze(op.Constant(value_floats=[1.0, 1.0, 1.0]), [0])
    distances = op.Expand(op.Constant(value_float=3e38), op.Shape(op.MatMul(ones, by_axis)))
    rows = op.Identity(first)
    last = op.Identity(first)
    for _ in range(iteration_count):  # Unrolled, because an iteration costs as much as 3 operators.
        distances, row_1 = _select_farthest(columns, by_axis, ones, distances, last)
        distances, row_2 = _select_farthest(columns, by_axis, ones, distances, row_1)
        distances, row_3 = _select_farthest(columns, by_axis, ones, distances, row_2)
        distances, last = _select_farthest(columns, by_axis, ones, distances, row_3)
        rows = op.Concat(rows, row_1, row_2, row_3, last, axis=1)
    return rows


def _split_clouds(pos: Any, ptr: Any) -> Any:
    """Reshape `[T, 3]` to `[B, P, 3]`. An exported graph accepts only clouds of equal size."""
    cloud_count = op.Sub(op.Shape(ptr), op.Constant(value_ints=[1]))
    return op.Reshape(pos, op.Concat(cloud_count, op.Constant(value_ints=[-1, 3]), axis=0))


def _translate_farthest_points(
    pos: Any, ptr: Any, count: int, start_at_farthest: bool, backend: str
) -> Any:
    clouds = _split_clouds(pos, ptr)
    if start_at_farthest:
        extents = op.ReduceSumSquare(clouds, [2], keepdims=0)
    else:
        direction = op.Constant(value_floats=START_DIRECTION)
        extents = op.ReduceSum(op.Mul(clouds, direction), [2], keepdims=0)
    iteration_count = op.Constant(value_int=math.ceil((count - 1) / 4))
    rows = _sample_farthest_points(clouds, op.ArgMax(extents, axis=1), iteration_count)
    rows = op.Slice(rows, [0], [count], [1])
    # Once every distance is 0, ArgMax returns 0. So only the first 0 is a distinct point.
    nonzero_count = op.ReduceSum(op.Sign(rows), [1], keepdims=0)
    one = op.Constant(value_int=1)
    distinct_count = op.Min(op.Add(nonzero_count, one), op.Constant(value_int=count))
    return op.Add(rows, op.Unsqueeze(op.Slice(ptr, [0], [-1]), [1])), distinct_count


def _translate_k_nearest(queries: Any, ptr: Any, points: Any, k: int, backend: str) -> Any:
    """Compute `|q|² + |p|² - 2 q·p` as one product, in float64 because its terms cancel."""

    def compute_terms(pos: Any) -> tuple[Any, Any, Any]:
        pos = op.Cast(pos, to=TensorProto.DOUBLE)
        squared_norms = op.ReduceSum(op.Mul(pos, pos), [2])
        return pos, squared_norms, op.Expand(op.CastLike(1.0, pos), op.Shape(squared_norms))

    left = op.Concat(*compute_terms(_split_clouds(queries, ptr)), axis=2)
    points, squared_norms, ones = compute_terms(points)
    right = op.Concat(op.Mul(points, op.CastLike(-2.0, points)), ones, squared_norms, axis=2)
    distances = op.CastLike(op.MatMul(left, op.Transpose(right, perm=[0, 2, 1])), queries)
    indices = op.TopK(distances, op.Constant(value_ints=[k]), axis=2, largest=0)[1]
    return op.Reshape(indices, op.Constant(value_ints=[-1, k]))


def add_nested_functions(model: Any) -> None:
    """Add to the ONNX `model` the functions that other functions call, which the exporter omits."""
    function = ir.serde.deserialize_function(_select_farthest.to_function_proto())
    model.functions[function.identifier()] = function


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.caps_plugins.farthest_points.default: _translate_farthest_points,
    torch.ops.caps_plugins.k_nearest.default: _translate_k_nearest,
    torch.ops.aten.embedding_bag.padding_idx: _translate_embedding_bag,
    torch.ops.aten.index_add.default: _translate_index_add,
    torch.ops.aten.searchsorted.Tensor: _translate_searchsorted,
    torch.ops.aten.sort.stable: _translate_stable_sort,
}
