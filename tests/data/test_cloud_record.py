import torch
from torch.testing import assert_close

from caps_plugins.data import NormalizeSphere, RemoveOutliers, SubsamplePoints, collate_clouds
from caps_plugins.data.cloud_record import CloudRecord


def test_transformed_and_batched_records_equal_pygs():
    records = [CloudRecord(pos=torch.randn(n, 3), x=torch.randn(n, 2)) for n in (90, 40, 70)]
    clouds = [record.to_pyg() for record in records]
    for transform in (RemoveOutliers(), SubsamplePoints(50, random=False), NormalizeSphere()):
        records, clouds = list(map(transform, records)), list(map(transform, clouds))

    expected = collate_clouds(clouds)["data"].to_dict()
    assert_close(CloudRecord.from_data_list(records).to_dict(), expected)
