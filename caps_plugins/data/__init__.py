"""Data sets, transforms and collation. A cloud is a PyG `Data`, and an image is a uint8 tensor."""

from caps_plugins.data.base import LabelledDataset, add_dataset_meta
from caps_plugins.data.cleaning import RemoveOutliers
from caps_plugins.data.clouds import load_cloud
from caps_plugins.data.collate import collate_clouds, collate_images
from caps_plugins.data.generated import GeneratedClouds, GeneratedImages
from caps_plugins.data.generated_digits import AffineMNIST, OverlappingMNIST, RotatedMNIST
from caps_plugins.data.image_datasets import CIFAR10, CIFAR100, MNIST, SVHN, FashionMNIST, SmallNORB
from caps_plugins.data.image_folder import ImageFolder, load_image
from caps_plugins.data.image_tar import ImageTar
from caps_plugins.data.modelnet import ModelNet, ModelNetH5
from caps_plugins.data.point_folder import PointFolder
from caps_plugins.data.scenes.dataset import SceneFolder, collate_scans
from caps_plugins.data.shapenet import ShapeNetCore13, ShapeNetPart
from caps_plugins.data.transforms import (
    AddNoise,
    AddOutliers,
    CloudTransform,
    NormalizeSphere,
    RandomStretch,
    RandomTurn,
    SubsamplePoints,
)
from caps_plugins.data.webdataset_images import WebDatasetImages

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "SVHN",
    "AddNoise",
    "AddOutliers",
    "AffineMNIST",
    "CloudTransform",
    "FashionMNIST",
    "GeneratedClouds",
    "GeneratedImages",
    "ImageFolder",
    "ImageTar",
    "LabelledDataset",
    "ModelNet",
    "ModelNetH5",
    "NormalizeSphere",
    "OverlappingMNIST",
    "PointFolder",
    "RandomStretch",
    "RandomTurn",
    "RemoveOutliers",
    "RotatedMNIST",
    "SceneFolder",
    "ShapeNetCore13",
    "ShapeNetPart",
    "SmallNORB",
    "SubsamplePoints",
    "WebDatasetImages",
    "add_dataset_meta",
    "collate_clouds",
    "collate_images",
    "collate_scans",
    "load_cloud",
    "load_image",
]
