"""The ONNX translations of the neighborhood ops, on inputs where they could differ from torch."""

import pytest
import torch
from torch import nn

from caps_plugins.ops import farthest_points, k_nearest
from caps_plugins.ops.packing import make_uniform_ptr

pytestmark = pytest.mark.slow


class Neighborhoods(nn.Module):
    def forward(self, pos):
        rows, ptr = pos.flatten(0, 1), make_uniform_ptr(pos)
        sample = farthest_points(rows, ptr, 11)  # The loop's 4 steps do not divide the 10 others.
        return sample, k_nearest(rows, ptr, rows[sample], 3)


def test_neighborhoods_match_torch_with_repeated_and_distant_points(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from caps_plugins.engine.deployment import onnx_export, onnx_ops

    torch.manual_seed(0)
    pos = torch.randn(4, 40, 3)
    pos[1] = pos[1, torch.arange(40) % 5]
    pos[2] = pos[2, 0].clone()
    pos[3] += 5000
    program = torch.onnx.export(
        Neighborhoods().eval(),
        (pos,),
        custom_translation_table=onnx_ops.TRANSLATIONS,
        opset_version=onnx_export.OPSET,
        optimize=False,
    )
    onnx_export._finalize_model(program.model)
    program.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    sample, neighbors = map(torch.from_numpy, session.run(None, {"pos": pos.numpy()}))
    expected_sample, expected_neighbors = Neighborhoods()(pos)

    assert torch.equal(sample, expected_sample)
    points, cloud = pos.flatten(0, 1)[sample], torch.arange(160)[:, None] // 40
    assert torch.equal(points[cloud, neighbors], points[cloud, expected_neighbors])
