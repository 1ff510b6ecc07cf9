"""Point cloud transforms. They compose with PyG's transforms, but do not import PyG."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from copy import copy
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from caps_plugins.checks import check_positive
from caps_plugins.data.sampling import select_scattered_rows
from caps_plugins.ops.cpu.jit import kernel

if TYPE_CHECKING:
    from torch_geometric.data import Data


class CloudTransform(ABC):
    """Base class of point cloud transforms, with the call behavior of PyG's `BaseTransform`.

    A call passes a shallow copy of its `Data` to `forward`, so the input keeps its attributes.
    """

    def __call__(self, data: Data) -> Data:
        return self.forward(copy(data))

    @abstractmethod
    def forward(self, data: Data) -> Data:
        """Transform `data`, whose `pos` is `[P, 3]`. Assign new tensors; modify none in place."""

    def __repr__(self) -> str:
        # PyG compares the repr of a `pre_transform` to detect a stale processed data set.
        arguments = (f"{key}={value!r}" for key, value in vars(self).items() if key[0] != "_")
        return f"{type(self).__name__}({', '.join(arguments)})"


class NormalizeSphere(CloudTransform):
    """Center a cloud on its mean and scale it into the unit sphere. Equal points become zeros.

    The divisor, in the input's units, is stored as `data.radius` with shape `[1]`, which batches
    to `[B]`. An existing `radius` is not replaced, so normalizing twice keeps the original size.
    """

    def __init__(self) -> None:
        _normalize_points(np.ones((1, 3), np.float32))  # Forked workers inherit the loaded kernel.

    def forward(self, data: Data) -> Data:
        pos = data.pos
        is_supported = pos.is_cpu and pos.dtype == torch.float32 and not pos.requires_grad
        if is_supported and pos.shape[1:] == (3,) and pos.numel():
            data.pos, radius = map(torch.from_numpy, _normalize_points(pos.contiguous().numpy()))
        else:
            centered = pos - pos[:1]  # Exact for equal points, and far from the origin.
            centered = centered - centered.mean(dim=0)
            radius = torch.linalg.vector_norm(centered, dim=1).amax(dim=0, keepdim=True)
            data.pos = centered / radius if radius > 0 else centered
        if getattr(data, "radius", None) is None:
            data.radius = radius.detach()
        return data


@kernel
def _normalize_points(pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(pos - mean) / radius` and `[radius]`. torch is slow along an axis of size 3."""
    x = y = z = max_squared_norm = 0.0
    for row in range(len(pos)):
        x, y, z = x + pos[row, 0], y + pos[row, 1], z + pos[row, 2]
    x, y, z = x / len(pos), y / len(pos), z / len(pos)
    output = np.empty_like(pos)
    for row in range(len(pos)):
        dx, dy, dz = pos[row, 0] - x, pos[row, 1] - y, pos[row, 2] - z
        output[row, 0], output[row, 1], output[row, 2] = dx, dy, dz
        max_squared_norm = max(max_squared_norm, dx * dx + dy * dy + dz * dz)
    radius = np.float32(np.sqrt(max_squared_norm))
    if radius > 0:
        values = output.ravel()
        for index in range(len(values)):
            values[index] /= radius
    return output, np.full(1, radius, np.float32)


class SubsamplePoints(CloudTransform):
    """Select at most `count` points without replacement, with their per-point attributes.

    Args:
        count: The maximum number of output points.
        random: Sample anew on each call. Otherwise the selection is deterministic, stratified over
            the stored order, and not aligned with scan lines.
        fewest: If set, each cloud's point count is sampled from `[fewest, count]`, to train on
            several densities. Requires `random=True`.
    """

    def __init__(self, count: int, *, random: bool = True, fewest: int | None = None) -> None:
        self.count, self.random = check_positive("count", count), random
        if fewest is not None and not (random and check_positive("fewest", fewest) <= count):
            raise ValueError(f"fewest needs random=True and at most count={count}, got {fewest}.")
        self.fewest = fewest

    def forward(self, data: Data) -> Data:
        point_count, count = data.pos.size(0), self.count
        if self.fewest is not None:
            count = int(torch.randint(self.fewest, count + 1, ()))
        if point_count > count:
            if self.random:
                indices = torch.randperm(point_count)[:count]
            elif getattr(data, "_shuffled", False):  # HDF5 shards have no scan lines.
                indices = torch.from_numpy(np.arange(count) * point_count // count)
            else:
                indices = torch.from_numpy(select_scattered_rows(point_count, count))
            attributes = data.to_dict()
            for key, value in attributes.items():
                if isinstance(value, Tensor) and value.shape[:1] == (point_count,):
                    data[key] = value.index_select(0, indices.to(value.device))
            if "num_nodes" in attributes:
                data.num_nodes = count
        return data


def get_normals(data: Data, key: str | None) -> Tensor | None:
    """Return `data[key]` if it contains normals, `[P, 3]`, and otherwise None.

    `x` is PyG's key for any features, so it counts as normals only if it is floating-point and at
    least 90% of its nonzero rows have a length within 1% of 1. Other keys need only the shape.
    """
    vectors = getattr(data, key, None) if key else None
    if not isinstance(vectors, Tensor) or vectors.shape != (len(data.pos), 3):
        return None
    if key != "x":
        return vectors
    if not vectors.is_floating_point():
        return None
    lengths = torch.linalg.vector_norm(vectors, dim=1)
    unit_count = int(((lengths - 1).abs() < 0.01).count_nonzero())
    return vectors if unit_count >= 0.9 * int(lengths.count_nonzero()) else None


class RandomStretch(CloudTransform):
    """Scale each axis by a random factor, then translate the cloud.

    Args:
        stretch: Factors are log-uniform in `[1 / stretch, stretch]`.
        shift: Offsets are uniform in `[-shift, shift]` on each axis.
        mirror: Also negate x with probability 0.5. In ModelNet10 that swaps left and right.
        normals: The key of the normals, which are transformed to match. Under `"x"`, features
            that are not `[P, 3]` unit vectors, such as colors, are left unchanged.
    """

    def __init__(
        self,
        stretch: float = 1.2,
        shift: float = 0.0,
        *,
        mirror: bool = False,
        normals: str | None = None,
    ) -> None:
        if stretch < 1:
            raise ValueError(f"stretch must be at least 1, got {stretch}.")
        self.stretch, self.shift, self.mirror, self.normals = stretch, shift, mirror, normals

    def forward(self, data: Data) -> Data:
        pos = data.pos if data.pos.is_floating_point() else data.pos.float()
        uniform = [2 * value - 1 for value in torch.rand(6).tolist()]  # Faster than tiny tensors.
        factors = pos.new_tensor([self.stretch**value for value in uniform[:3]])
        if self.mirror and torch.rand(()) < 0.5:
            factors[0] *= -1
        offsets = pos.new_tensor([self.shift * value for value in uniform[3:]])
        data.pos = torch.addcmul(offsets, pos, factors)
        if (normals := get_normals(data, self.normals)) is not None:
            data[self.normals] = torch.nn.functional.normalize(normals / factors, dim=1)
        return data


class RandomTurn(CloudTransform):
    """Rotate a cloud about z by a random multiple of 90 degrees, mirrored with probability 0.5.

    Unlike an arbitrary rotation, this keeps the edges of CAD shapes axis-aligned.

    Args:
        probability: The probability of transforming a cloud. Below 1, a model can still learn
            the usual orientation of a class.
        normals: The key of the normals, which are transformed to match. Under `"x"`, features
            that are not `[P, 3]` unit vectors, such as colors, are left unchanged.
    """

    def __init__(self, probability: float = 1.0, *, normals: str | None = None) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must be from 0 to 1, got {probability}.")
        self.probability, self.normals = probability, normals

    def forward(self, data: Data) -> Data:
        apply_sample, swap_sample, *sign_samples = torch.rand(4).tolist()
        if apply_sample < self.probability:
            signs = [1 if sample < 0.5 else -1 for sample in sign_samples] + [1]
            has_normals = get_normals(data, self.normals) is not None
            for key in ("pos", self.normals) if has_normals else ("pos",):
                vectors = data[key][:, [1, 0, 2]] if swap_sample < 0.5 else data[key]
                data[key] = vectors * vectors.new_tensor(signs)
        return data


class AddNoise(CloudTransform):
    """Add Gaussian noise to each coordinate (PointCaps, Fig. 4).

    Args:
        std: The standard deviation on each axis.
    """

    def __init__(self, std: float) -> None:
        self.std = _check_std(std)

    def forward(self, data: Data) -> Data:
        data.pos = data.pos.add(torch.randn_like(data.pos), alpha=self.std)
        return data


class AddOutliers(CloudTransform):
    """Replace random points by samples of a Gaussian at the origin (PointCaps, Fig. 4).

    The point count and order are unchanged, and an outlier keeps the other attributes of its row.

    Args:
        count: The number of points to replace. In a smaller cloud, all points are replaced.
        fraction: The fraction of points to replace, instead of `count`.
        std: The standard deviation on each axis. The default is the paper's, for the unit sphere.
    """

    def __init__(
        self, count: int | None = None, *, fraction: float | None = None, std: float = 0.2
    ) -> None:
        if (count is None) == (fraction is None):
            raise ValueError(f"Pass either count or fraction, got {count} and {fraction}.")
        if count is not None and not (isinstance(count, Integral) and count >= 0):
            raise ValueError(
                f"count must be an integer of at least 0, got {count!r}. Or pass fraction."
            )
        if fraction is not None and not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, got {fraction}.")
        self.count, self.fraction, self.std = count, fraction or 0.0, _check_std(std)

    def forward(self, data: Data) -> Data:
        pos = data.pos
        count = round(self.fraction * len(pos)) if self.count is None else self.count
        rows = torch.randperm(len(pos), device=pos.device)[:count]
        data.pos = pos.index_copy(0, rows, self.std * torch.randn_like(pos[:count]))
        return data


def _check_std(std: float) -> float:
    if not 0 <= std < math.inf:
        raise ValueError(f"std must be finite and at least 0, got {std}.")
    return std
