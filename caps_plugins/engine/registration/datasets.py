"""Registers datasets, cloud transforms and data loader functions, without PyG or torchvision."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch.utils.data import Dataset

from caps_plugins import data
from caps_plugins.engine.registration.discovery import list_public_classes, make_lazy_factory
from caps_plugins.registry import DATASETS, FUNCTIONS, TRANSFORMS, build_transforms


def _accept_pipeline(dataset_class: type) -> Callable[..., Any]:
    """Return a factory that takes the dataset's transform as `pipeline`, a list of configs."""

    @wraps(dataset_class, updated=())
    def build(pipeline: Sequence[Any] = (), **options: Any) -> Any:
        from torchvision.transforms import Compose

        return dataset_class(transform=Compose(build_transforms(pipeline)), **options)

    return build


@FUNCTIONS.register_module()
def keep_torch_seeding(worker_id: int) -> None:
    """Do nothing, as a `worker_init_fn`. mmengine's default repeats one stream every epoch."""


for _dataset_class in list_public_classes(data, Dataset):
    DATASETS.register_module(module=_accept_pipeline(_dataset_class))

for _transform in (
    *list_public_classes(data, data.CloudTransform),
    make_lazy_factory("torch_geometric.transforms", "RandomJitter"),
    make_lazy_factory("torch_geometric.transforms", "RandomRotate"),
):
    TRANSFORMS.register_module(module=_transform)

for _function in (data.collate_clouds, data.collate_images, data.collate_scans):
    FUNCTIONS.register_module(module=_function)
