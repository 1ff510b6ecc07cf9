"""Training sets that stay on the device, with their pipelines applied to whole batches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from caps_plugins import data

type Columns = dict[
    str, Tensor
]  # Each is `[B, ...]`. A cloud's per-point tensors are `[B, P, ...]`.

MAX_BYTES = 2**31
# At the start of a pipeline these run once per sample, when the data set is loaded.
_DETERMINISTIC_TRANSFORMS = (data.NormalizeSphere, v2.Resize, v2.CenterCrop, v2.Pad)


class DeviceData:
    """Yields a DataLoader's batches as `{"indices": [B]}`, which `load_batch` turns into inputs.

    Args:
        dataloader: Its batch sampler gives the order, and each rank's share.
        columns: The samples, with their labels as `target` or `y`.
        point_keys: The columns that have one entry per point.
        transforms: The random part of the pipeline.
    """

    def __init__(
        self, dataloader: DataLoader, columns: Columns, point_keys: list[str], transforms: list
    ) -> None:
        self.batch_sampler: Any = dataloader.batch_sampler
        self.columns, self.point_keys = columns, point_keys
        self.device = next(iter(columns.values())).device
        self.steps: list[Callable[[Columns], None]] = [
            partial(_BATCH_TRANSFORMS[type(transform)], transform, point_keys)
            for transform in transforms
        ]

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        batches = list(self.batch_sampler)
        indices = torch.tensor([index for batch in batches for index in batch], device=self.device)
        return ({"indices": batch} for batch in indices.split(list(map(len, batches))))

    def load_batch(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Return the augmented samples at `batch["indices"]` as their collate function would."""
        columns = {key: column[batch["indices"]] for key, column in self.columns.items()}
        for step in self.steps:
            step(columns)
        if not self.point_keys:
            return columns
        from torch_geometric.data import Batch

        del columns["point_count"]
        cloud_count, point_count = columns["pos"].shape[:2]
        clouds = torch.arange(cloud_count + 1, device=self.device)
        cloud_index = clouds[:-1, None].expand(-1, point_count).flatten()
        packed = {
            key: column if key == "y" else column.flatten(0, 1) for key, column in columns.items()
        }
        return {"data": Batch(**packed, batch=cloud_index, ptr=clouds * point_count)}


def load_to_device(dataloader: DataLoader, device: torch.device) -> DeviceData | None:
    """Return `dataloader`'s data on `device`, or `None` if it is too large or needs the CPU."""
    dataset = dataloader.dataset
    collate = getattr(dataloader.collate_fn, "func", dataloader.collate_fn)
    if not isinstance(dataset, data.LabelledDataset) or collate not in (
        data.collate_clouds,
        data.collate_images,
    ):
        return None
    if type(dataset).__getitem__ is not data.LabelledDataset.__getitem__:
        return None
    transforms = list(getattr(dataset.transform, "transforms", filter(None, [dataset.transform])))
    prefix = []
    while transforms and type(transforms[0]) in _DETERMINISTIC_TRANSFORMS:
        prefix.append(transforms.pop(0))
    if not all(map(_has_batch_form, transforms)):
        return None

    samples, byte_count = [], 0
    for index in dataset.indices.tolist():
        sample = dataset.sample(index)
        for transform in prefix:
            sample = transform(sample)
        fields = {"images": sample} if isinstance(sample, Tensor) else sample.to_dict()
        samples.append({key: value for key, value in fields.items() if isinstance(value, Tensor)})
        byte_count = max(byte_count, len(dataset) * sum(v.nbytes for v in samples[-1].values()))
        if byte_count > MAX_BYTES or samples[-1].keys() != samples[0].keys():
            return None

    point_counts = [len(sample["pos"]) for sample in samples if "pos" in sample]
    point_keys = [
        key for key in samples[0] if point_counts and [len(s[key]) for s in samples] == point_counts
    ]
    if not _has_uniform_batches(samples, point_keys, transforms):
        return None
    columns = {key: pad_sequence([s[key] for s in samples], batch_first=True) for key in samples[0]}
    columns["y" if point_keys else "target"] = torch.as_tensor(
        dataset.labels[dataset.indices]
    ).long()
    if point_keys:
        columns["point_count"] = torch.tensor(point_counts)
    return DeviceData(
        dataloader, {k: v.to(device) for k, v in columns.items()}, point_keys, transforms
    )


def _has_batch_form(transform: Any) -> bool:
    if type(transform) is v2.RandomCrop:
        return (
            transform.padding_mode == "constant"
            and transform.fill == 0
            and not transform.pad_if_needed
        )
    return type(transform) in _BATCH_TRANSFORMS and getattr(transform, "random", True)


def _has_uniform_batches(samples: list[Columns], point_keys: list[str], transforms: list) -> bool:
    """Return whether `transforms` give all samples one shape, and have no normals to rotate."""
    if any(getattr(transform, "normals", None) in samples[0] for transform in transforms):
        return False
    ragged_keys = {key for key in samples[0] if len({s[key].shape for s in samples}) > 1}
    counts = [
        transform.count for transform in transforms if type(transform) is data.SubsamplePoints
    ]
    if not (ragged_keys and counts):
        return not ragged_keys
    return ragged_keys <= set(point_keys) and min(len(s["pos"]) for s in samples) >= counts[0]


def _subsample_points(transform: Any, point_keys: list[str], columns: Columns) -> None:
    """With `fewest`, a cloud repeats its smaller sample up to `count`, to keep shapes fixed."""
    pos = columns["pos"]
    cloud_count, padded_count = pos.shape[:2]
    count = min(transform.count, padded_count)
    if count == padded_count and transform.fewest is None:
        return
    ranks = torch.arange(padded_count, device=pos.device)
    keys = torch.rand(cloud_count, padded_count, device=pos.device)
    selected = (keys + (ranks >= columns["point_count"][:, None])).argsort(dim=1)[:, :count]
    if transform.fewest is not None:
        sizes = torch.randint(
            transform.fewest, transform.count + 1, (cloud_count, 1), device=pos.device
        )
        selected = selected.gather(1, ranks[:count] % sizes)
    clouds = torch.arange(cloud_count, device=pos.device)[:, None]
    columns.update({key: columns[key][clouds, selected] for key in point_keys})
    columns["point_count"] = columns["point_count"].clamp_max(count)


def _stretch_clouds(transform: Any, point_keys: list[str], columns: Columns) -> None:
    pos = columns["pos"]
    exponents, offsets, signs = 2 * torch.rand(3, len(pos), 1, 3, device=pos.device) - 1
    factors = transform.stretch**exponents
    if transform.mirror:
        factors[..., 0] = factors[..., 0].copysign(signs[..., 0])
    columns["pos"] = torch.addcmul(transform.shift * offsets, pos, factors)


def _rotate_clouds(transform: Any, point_keys: list[str], columns: Columns) -> None:
    pos = columns["pos"]
    chance, swap, signs = (torch.rand(len(pos), 1, 4, device=pos.device)).split([1, 1, 2], dim=2)
    xy = pos[..., :2].where(swap < 0.5, pos[..., :2].flip(2))
    xy = xy.where(signs < 0.5, -xy).where(chance < transform.probability, pos[..., :2])
    columns["pos"] = torch.cat([xy, pos[..., 2:]], dim=2)


def _add_noise(transform: Any, point_keys: list[str], columns: Columns) -> None:
    columns["pos"] = columns["pos"].add(torch.randn_like(columns["pos"]), alpha=transform.std)


def _flip_images(transform: Any, point_keys: list[str], columns: Columns) -> None:
    images = columns["images"]
    is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < transform.p
    columns["images"] = images.flip(3).where(is_flipped, images)


def _crop_images(transform: Any, point_keys: list[str], columns: Columns) -> None:
    images = functional.pad(columns["images"], transform.padding or [0] * 4)
    windows = images.unfold(2, transform.size[0], 1).unfold(3, transform.size[1], 1)
    top, left = (torch.randint(n, (len(images),), device=images.device) for n in windows.shape[2:4])
    columns["images"] = windows[torch.arange(len(images), device=images.device), :, top, left]


_BATCH_TRANSFORMS: dict[type, Callable[[Any, list[str], Columns], None]] = {
    data.SubsamplePoints: _subsample_points,
    data.RandomStretch: _stretch_clouds,
    data.RandomTurn: _rotate_clouds,
    data.AddNoise: _add_noise,
    v2.RandomHorizontalFlip: _flip_images,
    v2.RandomCrop: _crop_images,
}
