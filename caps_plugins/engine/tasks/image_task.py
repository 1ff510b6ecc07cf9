"""The base class of tasks whose input is an image."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor

from caps_plugins.engine.tasks.base import BaseTask, FileWriter, InferenceResult, ModuleSource
from caps_plugins.engine.tasks.image_pipeline import ImagePipeline
from caps_plugins.engine.tasks.input_pipeline import PreparedSample
from caps_plugins.engine.tasks.onnx_graphs import ImageGraph
from caps_plugins.engine.tasks.preprocessors import ImagePreprocessor
from caps_plugins.routing import Routing

_PLOTTED_ROUTING_COUNT = 2


class ImageTask(BaseTask):
    """A task whose batch has `images`, `[B, C, H, W]`, and in training `target`, `[B]`.

    Args:
        network: The network or its config. It is converted to channels-last memory format.
        data_preprocessor: By default an `ImagePreprocessor`.
        init_cfg: mmengine's weight initialization config.
    """

    modality = "image"
    figure_suffixes = (".png",)

    def __init__(
        self,
        network: ModuleSource,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, data_preprocessor or ImagePreprocessor(), init_cfg)
        self.network.to(memory_format=torch.channels_last)

    def build_input_pipeline(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> ImagePipeline:
        if name := next(iter(read_options), None):
            raise ValueError(f"--{name} applies to point files, but the model takes images.")
        channels = getattr(self.network, "in_chans", config.model.network.get("in_chans", 3))
        return ImagePipeline(config, dataset_meta, channels)

    def build_onnx_graph(self, pipeline: ImagePipeline) -> ImageGraph:
        return ImageGraph(self, (pipeline.channels, *pipeline.compute_output_size()))

    def visualize(
        self, file: Path, pipeline: ImagePipeline, prepared: PreparedSample, result: InferenceResult
    ) -> dict[str, FileWriter]:
        from caps_plugins.viz.images import plot_image

        pixels = prepared.sample.permute(1, 2, 0).numpy()
        type_maps = self.compute_capsule_type_maps(prepared.sample)[:_PLOTTED_ROUTING_COUNT]
        scores = dict(zip(self.class_names, result.scores[0].tolist(), strict=True))
        return {".png": partial(plot_image, file.name, pixels, type_maps, scores)}

    @torch.no_grad()
    def compute_capsule_type_maps(self, image: Tensor) -> list[np.ndarray]:
        """Return the most active capsule type at each position, `[H', W']`, per routing layer.

        Activations are centered per type, because some types are more active at every position.

        Args:
            image: uint8 `[C, H, W]`.
        """
        activations: list[Tensor] = []
        with ExitStack() as hooks:
            for module in self.modules():
                if isinstance(module, Routing):
                    hook = module.register_forward_hook(
                        lambda _, __, output: activations.append(output.activation[0])
                    )
                    hooks.callback(hook.remove)
            self.infer(self.data_preprocessor({"images": image[None]}))
        return [
            (activation - activation.mean(dim=(0, 1))).argmax(dim=2).cpu().numpy()
            for activation in activations
            if activation.dim() == 3
        ]
