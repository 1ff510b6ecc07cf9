"""Semantic segmentation of complete scans."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor, nn

from caps_plugins import io
from caps_plugins.checks import check_choice
from caps_plugins.data.sampling import select_scattered_rows
from caps_plugins.data.scenes.blocks import Block, iterate_blocks
from caps_plugins.data.scenes.reading import UNLABELED, Scan, ScanSource
from caps_plugins.data.scenes.schema import SceneSchema
from caps_plugins.data.scenes.tiles import TileIndex, normalize_tiles
from caps_plugins.engine.tasks.base import (
    MODES,
    BaseTask,
    FileWriter,
    InferenceResult,
    ModuleSource,
)
from caps_plugins.engine.tasks.cloud_task import get_network_inputs
from caps_plugins.engine.tasks.input_pipeline import PreparedSample
from caps_plugins.engine.tasks.scene_pipeline import ScenePipeline, ScenePreprocessor
from caps_plugins.progress import create_progress_bar
from caps_plugins.registry import MODELS
from caps_plugins.viz.scene import Panel, Scene, get_part_colors, make_legend

_MAX_PLOTTED_POINTS = 60_000
_CPU_BATCH_TILES, _GPU_BATCH_TILES = 4, 128
_MAX_CLASS_WEIGHT = 5.0


@MODELS.register_module()
class SceneSegmenter(BaseTask):
    """Trains a network on tiles of scans, and labels complete scans with overlapping tiles.

    The loss is a weighted cross-entropy plus one minus the mean soft IoU of a batch's classes.
    If the network has `compute_head_logits`, it is the sum of that loss over the heads.

    Args:
        network: A module that maps `(x, pos, batch, dim_size)` to `[T, K]` logits, or its config.
        schema: The fields of a `SceneSchema`. Training fills it in from the `SceneFolder`.
        balance: The exponent of a class's inverse frequency in its weight. 0 disables weighting.
        overlap: The fraction of a tile that belongs to neighboring tiles, in prediction. The
            network processes each voxel `1 / (1 - overlap)` times on average.
        data_preprocessor: By default a `ScenePreprocessor`.
        init_cfg: mmengine's weight initialization config.
    """

    modality = "scene"
    figure_suffixes = (".png", ".html", ".ply")
    has_embedding = False
    class_weights: Tensor

    def __init__(
        self,
        network: ModuleSource,
        schema: Mapping[str, Any] | None = None,
        balance: float = 0.25,
        overlap: float = 0.5,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        if not 0 <= overlap < 1:
            raise ValueError(f"overlap must be at least 0 and below 1, got {overlap}.")
        if schema is None and isinstance(network, Mapping):
            # mmengine builds the model before the data. `ModelSetupHook` then builds it again.
            network = {**network, "num_classes": 1, "in_channels": 0}
        super().__init__(network, data_preprocessor or ScenePreprocessor(), init_cfg)
        self._schema, self.overlap = schema and SceneSchema(**schema), overlap
        counts = torch.tensor(schema["class_counts"] if schema else [1] * self.network.num_classes)
        weights = (counts.max() / counts).pow(balance).clamp_max(_MAX_CLASS_WEIGHT)
        self.register_buffer("class_weights", weights, persistent=False)

    @property
    def schema(self) -> SceneSchema:
        """The label IDs, attributes and scale of the training data."""
        if not self._schema:
            raise ValueError("SceneSegmenter has schema=None. Train it on a SceneFolder first.")
        return self._schema

    def forward(self, data: Any, mode: str = "tensor") -> Any:
        """Return the logits or losses of a PyG `Batch` of tiles, or one result per `ScanSource`."""
        check_choice("mode", mode, MODES)
        if mode == "predict":
            return [{"confusion": self._compute_confusion(source)} for source in data]
        inputs = get_network_inputs(data)
        if mode == "tensor":
            return self.network(*inputs)
        compute_heads = getattr(self.network, "compute_head_logits", None)
        heads = compute_heads(*inputs) if compute_heads else [self.network(*inputs)]
        losses = [self._compute_losses(logits.float(), data.y) for logits in heads]
        return {name: sum(head_losses[name] for head_losses in losses) for name in losses[0]}

    @torch.no_grad()
    def segment(self, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's class index, `[P]` uint8, and its probability, `[P]` float32."""
        indices, confidence = np.empty(len(scan.pos), np.uint8), np.empty(len(scan.pos), np.float32)
        with create_progress_bar(f"Labeling {scan.path.name}", "points", len(scan.pos)) as bar:
            for block in iterate_blocks(scan, self.schema.voxel_size):
                probabilities, classes = self._segment_block(block).max(dim=1)
                if not probabilities.isfinite().all():
                    raise ValueError(f"{scan.path}: its scores are not finite. Check the model.")
                indices[block.point_rows] = classes.byte().numpy()[block.point_voxels]
                confidence[block.point_rows] = probabilities.numpy()[block.point_voxels]
                bar.update(len(block.point_rows))
                del block  # Otherwise two blocks are in memory while the next is computed.
        return indices, confidence

    def build_input_pipeline(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> ScenePipeline:
        return ScenePipeline(config, self.schema, {**dataset_meta["reading"], **read_options})

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return each class's fraction of one scan as `scores`, and the label IDs as `parts`."""
        (scan,) = batch["data"]
        indices, confidence = map(torch.from_numpy, self.segment(scan))
        fractions = indices.bincount(minlength=len(self.schema.label_ids)) / len(indices)
        labels = torch.tensor(self.schema.label_ids)[indices.int()] if parts else None
        extras = {"confidence": confidence}
        return InferenceResult(fractions[None], torch.zeros(1, 0), labels, point_extras=extras)

    def visualize(
        self, file: Path, pipeline: ScenePipeline, prepared: PreparedSample, result: InferenceResult
    ) -> dict[str, FileWriter]:
        from caps_plugins.viz.clouds import plot_scene
        from caps_plugins.viz.page import write_page

        assert result.parts is not None
        pos, indices = prepared.sample.pos, self.schema.encode_labels(result.parts.numpy())
        palette = get_part_colors(np.arange(len(self.class_names)))

        def write_colored_points(path: Path) -> None:
            source = io.read_points(file, columns=pipeline.read_options["columns"])
            io.write_ply(path, source.pos, palette[indices])

        rows = select_scattered_rows(len(pos), _MAX_PLOTTED_POINTS)
        points = pos[rows] - np.quantile(pos[rows], [0.01, 0.99], axis=0).mean(axis=0)
        panel = Panel(f"predicted labels of {len(pos):,} points", points, palette[indices[rows]])
        legend = make_legend({index: self.class_names[index] for index in np.unique(indices)})
        scene = Scene(file.name, "", [panel], [], legend)
        return {
            ".png": partial(plot_scene, scene),
            ".html": partial(write_page, scene),
            ".ply": write_colored_points,
        }

    def build_onnx_graph(self, pipeline: ScenePipeline) -> NoReturn:
        raise ValueError(
            "A scene model has no ONNX graph, because its voxel features are computed outside the"
            " network. Export it to a directory instead."
        )

    def count_confusions(self, result: Mapping[str, Any]) -> Counter[tuple[int, int]]:
        confusion = result["confusion"]
        return Counter({(t, p): int(confusion[t, p]) for t, p in np.argwhere(confusion).tolist()})

    def _compute_losses(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        # [K, T]: reductions over a short last axis are slow on a CPU.
        log_probabilities = logits.T.contiguous().log_softmax(dim=0)
        one_hot = (target == torch.arange(logits.shape[1], device=target.device)[:, None]).float()
        counts = one_hot.sum(dim=1)
        weights = self.class_weights / (self.class_weights * counts).sum().clamp_min(1)
        probabilities = log_probabilities.exp() * (target >= 0)
        intersections = (probabilities * one_hot).sum(dim=1)
        ious = intersections / (probabilities.sum(dim=1) + counts - intersections).clamp_min(1)
        is_present = counts > 0
        return {
            "loss_labels": -((log_probabilities * one_hot).sum(dim=1) * weights).sum(),
            "loss_iou": ((1 - ious) * is_present).sum() / is_present.sum().clamp_min(1),
        }

    def _segment_block(self, block: Block) -> Tensor:
        """Return the `[interior_count, K]` probabilities: a mean that favors each tile's center."""
        device = self.class_weights.device
        tiles = TileIndex(block.pos, self.schema.tile_points).cover(
            block.interior_count, self.overlap
        )
        totals = torch.zeros(len(block.pos), len(self.schema.label_ids))
        for group in batched(tiles, _CPU_BATCH_TILES if device.type == "cpu" else _GPU_BATCH_TILES):
            rows = np.stack(group)
            pos = torch.from_numpy(normalize_tiles(block.pos.take(rows, axis=0)))
            x = torch.from_numpy(block.features.take(rows.ravel(), axis=0)).to(device)
            batch = torch.arange(len(rows), device=device).repeat_interleave(rows.shape[1])
            logits = self.network(x, pos.flatten(0, 1).to(device), batch, len(rows))
            distances = torch.einsum("bnc,bnc->bn", pos, pos)
            weights = (1 + distances / (distances.mean(dim=1, keepdim=True) + 1e-9)).pow(-3)
            probabilities = logits.float().T.contiguous().softmax(dim=0).cpu() * weights.flatten()
            totals.T.index_add_(1, torch.from_numpy(rows.ravel()), probabilities)
        return nn.functional.normalize(totals[: block.interior_count], p=1, dim=1, eps=1e-30)

    def _compute_confusion(self, source: ScanSource) -> np.ndarray:
        """Return the `[K, K]` point counts of `source`, with a row per true class."""
        schema, class_count = self.schema, len(self.schema.label_ids)
        scan = source.read(schema.attributes, labels=True)
        assert scan.labels is not None
        schema.check_scale(scan)
        targets = schema.encode_labels(scan.labels)
        unscored = set(np.unique(scan.labels[targets < 0]).tolist())
        if unknown := sorted(unscored - {UNLABELED, *schema.ignore_labels}):
            warnings.warn(
                f"{source.path}: the labels {unknown[:8]} are not in the training data, so their"
                " points are not scored.",
                stacklevel=1,
            )
        pairs = (targets.astype(np.int32) * class_count + self.segment(scan)[0])[targets >= 0]
        return np.bincount(pairs, minlength=class_count**2).reshape(class_count, class_count)
