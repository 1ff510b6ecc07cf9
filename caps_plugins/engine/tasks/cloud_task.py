"""The base class of tasks whose input is a point cloud. Importing it does not import PyG."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.config import Config
from torch import Tensor

from caps_plugins import io
from caps_plugins.data.sampling import select_scattered_rows
from caps_plugins.engine.tasks.base import BaseTask, FileWriter, InferenceResult, ModuleSource
from caps_plugins.engine.tasks.cloud_pipeline import CloudPipeline
from caps_plugins.engine.tasks.input_pipeline import PreparedSample
from caps_plugins.engine.tasks.onnx_graphs import CloudGraph
from caps_plugins.engine.tasks.preprocessors import CloudPreprocessor
from caps_plugins.viz.scene import INPUT_COLOR, Panel, Scene, get_part_colors, make_legend

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

_MAX_PLOTTED_POINTS = 16384  # More points add no visible detail and slow the HTML page.


def get_network_inputs(data: Batch) -> tuple[Tensor | None, Tensor, Tensor, int]:
    """Return the `x`, `pos`, `batch` and `dim_size` arguments of a point network for `data`."""
    return data.x, data.pos, data.batch, data.ptr.shape[0] - 1


class PointCloudTask(BaseTask):
    """A task whose batch has `data`, a PyG `Batch` with `pos` and in training `y`.

    Args:
        network: A module that takes `(x, pos, batch, dim_size)`, or its config.
        data_preprocessor: By default a `CloudPreprocessor`.
        init_cfg: mmengine's weight initialization config.
    """

    modality = "point_cloud"
    figure_suffixes = (".png", ".html", ".ply")

    def __init__(
        self,
        network: ModuleSource,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, data_preprocessor or CloudPreprocessor(), init_cfg)

    def build_input_pipeline(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> CloudPipeline:
        return CloudPipeline(config, dataset_meta, read_options)

    def build_onnx_graph(self, pipeline: CloudPipeline) -> CloudGraph:
        return CloudGraph(self, pipeline.channels)

    def select_onnx_outputs(
        self, output: Any, batch_size: int, point_count: int
    ) -> dict[str, Tensor]:
        """Name the ONNX outputs, given the network's `output` for clouds of `point_count`."""
        return {"scores": output.scores, "embedding": output.latent}

    def visualize(
        self, file: Path, pipeline: CloudPipeline, prepared: PreparedSample, result: InferenceResult
    ) -> dict[str, FileWriter]:
        from caps_plugins.viz.clouds import plot_scene
        from caps_plugins.viz.page import write_page

        def write_colored_points(path: Path) -> None:
            source = io.read_points(file, columns=pipeline.read_options.get("columns"))
            points, parts = prepared.sample.pos.numpy(), _get_parts(prepared.sample, result)
            if source.faces is None:  # The vertices of a mesh would not show its surface.
                points, parts = source.pos, parts[prepared.nearest_indices]
            io.write_ply(path, points, get_part_colors(parts))

        scene = self.build_scene(file.name, prepared.sample, result)
        return {
            ".png": partial(plot_scene, scene),
            ".html": partial(write_page, scene),
            ".ply": write_colored_points,
        }

    def build_scene(self, name: str, cloud: Data, result: InferenceResult) -> Scene:
        """Return the panels of `caps show`: the input and its parts. A subclass appends more.

        Args:
            name: The file name for the title.
            cloud: The transformed sample, on the CPU.
            result: The output of `infer` for `cloud`, on the CPU.
        """
        score, class_index = result.scores[0].max(dim=0)
        rows = select_scattered_rows(len(cloud.pos), _MAX_PLOTTED_POINTS)
        points, parts = cloud.pos.numpy()[rows], _get_parts(cloud, result)
        panels = [Panel(f"input, {len(cloud.pos):,} points", points, INPUT_COLOR)]
        part_indices, legend = np.unique(parts).tolist(), []
        if result.parts is not None:
            title = self.describe_parts(part_indices)
            panels.append(Panel(title, points, get_part_colors(parts[rows])))
            if part_names := self.get_part_names():
                legend = make_legend({index: part_names[index] for index in part_indices})
        title = f"{name}: {self.class_names[class_index]} ({score:.2f})"
        return Scene(title, "", panels, [], legend)

    def get_part_names(self) -> list[str]:
        """Return the name of each part index, or an empty list if parts have no fixed meaning."""
        return []

    def describe_parts(self, part_indices: list[int]) -> str:
        """Return the title of the panel that shows the distinct `part_indices`."""
        return f"{len(part_indices)} routed parts"


def _get_parts(cloud: Data, result: InferenceResult) -> np.ndarray:
    return np.zeros(len(cloud.pos), np.int64) if result.parts is None else result.parts.numpy()
