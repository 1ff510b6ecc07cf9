"""The input pipeline of point files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from caps_plugins import data, io
from caps_plugins.checks import check_choice
from caps_plugins.data.cloud_record import CloudRecord
from caps_plugins.data.clouds import ReadOptions
from caps_plugins.data.degenerate import check_distinct_points, check_float32_resolution
from caps_plugins.engine.tasks.input_pipeline import (
    InputPipeline,
    PreparedSample,
    is_custom_component,
)


class CloudPipeline(InputPipeline):
    """Reads point files with the training dataset's reader options.

    A sample is a `CloudRecord`, or a PyG `Data` if the task or a transform is not this package's.

    Args:
        config: The model's config, with `test_dataloader`.
        dataset_meta: The training dataset's `metainfo`, whose `reading` has its reader options.
        read_options: Values of `up` and `columns` that replace those of the training dataset.

    Attributes:
        channels: The number of features per point: 3 with normals, and otherwise 0.
    """

    suffixes = io.POINT_SUFFIXES

    def __init__(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> None:
        super().__init__(config)
        normals = bool(self.dataset_config.get("normals"))
        self.read_options = dict(dataset_meta.get("reading") or {"normals": normals})
        if (up := read_options.get("up")) not in (None, self.read_options.get("up")):
            check_choice("up axis", up, ("x", "y", "z"))
            self.read_options["mirror"] = False  # It describes the training files only.
        self.read_options |= read_options
        self.channels = 3 if self.read_options.get("normals") else 0

    def prepare(self, path: Path, *, parts: bool = False) -> PreparedSample:
        cloud: Any
        options = ReadOptions(**self.read_options)
        cloud, selected_points, all_points = options.read_traced_cloud(path)
        if self.has_custom_task or any(map(is_custom_component, self.transforms)):
            cloud = self.export_sample(cloud)
        loaded_points = cloud.pos.numpy()
        check_distinct_points(selected_points)
        cloud.row = torch.arange(len(cloud.pos))  # Transforms subsample it along with `pos`.
        sample = self.apply_transforms(cloud)
        rows = sample.pop("row").numpy()
        file_points, nearest_indices = selected_points[rows], None
        check_float32_resolution(file_points, "Save the file in float64, or centered.")
        check_float32_resolution(loaded_points[rows], "Remove the points that are far from it.")
        if parts:
            from scipy.spatial import KDTree

            tree = KDTree(file_points)
            nearest_indices = tree.query(all_points, workers=torch.get_num_threads())[1]
        return PreparedSample(sample, len(sample.pos), nearest_indices, file_points)

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        if isinstance(samples[0], CloudRecord):
            return {"data": CloudRecord.from_data_list(samples)}
        return data.collate_clouds(samples)

    def export_sample(self, sample: Any) -> Any:
        return sample.to_pyg() if isinstance(sample, CloudRecord) else sample
