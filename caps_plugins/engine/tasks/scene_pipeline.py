"""The inputs of a scene model: complete scans, or batches of tiles in training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from caps_plugins.data.scenes.reading import Scan, ScanSource
from caps_plugins.data.scenes.schema import SceneSchema
from caps_plugins.engine.tasks.input_pipeline import InputPipeline, PreparedSample
from caps_plugins.engine.tasks.preprocessors import CloudPreprocessor
from caps_plugins.io import COPY_SUFFIXES
from caps_plugins.registry import MODELS


@MODELS.register_module()
class ScenePreprocessor(CloudPreprocessor):
    """Moves a PyG `Batch` of tiles to the model's device, and leaves a list of scans on the CPU."""

    def forward(self, data: dict, training: bool = False) -> dict:
        """Return `data`, with a `Batch` in `data["data"]` on the model's device."""
        return data if isinstance(data["data"], list) else super().forward(data, training)


class ScenePipeline(InputPipeline):
    """Reads every point of a file, with the attributes that the model was trained on.

    Args:
        config: The model's config.
        schema: The model's schema.
        read_options: `columns` and `up`, as in `ScanSource`.
    """

    suffixes = COPY_SUFFIXES

    def __init__(
        self, config: Config, schema: SceneSchema, read_options: Mapping[str, Any]
    ) -> None:
        super().__init__(config)
        self.schema, self.read_options = schema, dict(read_options)

    def prepare(self, path: Path, *, parts: bool = False) -> PreparedSample:
        scan = ScanSource(path, **self.read_options).read(self.schema.attributes)
        self.schema.check_scale(scan)
        return PreparedSample(scan, len(scan.pos), np.arange(len(scan.pos)) if parts else None)

    def collate(self, samples: list[Scan]) -> dict[str, Any]:
        return {"data": samples}

    def can_batch(self, first: Scan, second: Scan) -> bool:
        return False
