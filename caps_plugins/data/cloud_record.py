"""A container for clouds in prediction, where importing PyG would take longer than the model."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor


class CloudRecord:
    """Named tensors, with the part of PyG's `Data` interface that this package's inference uses.

    Args:
        **tensors: `pos`, `[P, 3]`, and other attributes. As in PyG, `x` defaults to `None`.
    """

    pos: Tensor
    x: Tensor | None = None

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    @classmethod
    def from_data_list(cls, clouds: Sequence[Self]) -> Self:
        """Concatenate each attribute of `clouds`, and add PyG's `batch` and `ptr`."""
        counts = torch.tensor([0, *(len(cloud.pos) for cloud in clouds)])
        tensors = {key: torch.cat([cloud[key] for cloud in clouds]) for key in vars(clouds[0])}
        return cls(**tensors, batch=torch.repeat_interleave(counts[1:]), ptr=counts.cumsum(dim=0))

    def __getitem__(self, key: str) -> Tensor:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Tensor) -> None:
        vars(self)[key] = value

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def get(self, key: str, default: Any = None) -> Any:
        """Return the attribute `key`, or `default` if there is none."""
        return vars(self).get(key, default)

    def pop(self, key: str) -> Tensor:
        """Remove the attribute `key` and return it."""
        return vars(self).pop(key)

    def to_dict(self) -> dict[str, Tensor]:
        """Return the attributes by name."""
        return dict(vars(self))

    def to_pyg(self) -> Any:
        """Return a PyG `Data` with the same tensors."""
        from torch_geometric.data import Data

        return Data(**vars(self))

    def clone(self) -> Self:
        """Return a record with a copy of each tensor."""
        return type(self)(**{key: tensor.clone() for key, tensor in vars(self).items()})

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Return a record with each tensor on `device`."""
        moved = {key: t.to(device, non_blocking=non_blocking) for key, t in vars(self).items()}
        return type(self)(**moved)
