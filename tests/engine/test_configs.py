from importlib.util import find_spec
from uuid import uuid4

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from support import datasets as files
from support.scenes import write_scene_folder
from torchvision.transforms import v2

from caps_plugins import engine, registry
from caps_plugins.data import GeneratedClouds, collate_clouds
from caps_plugins.engine.configs import apply_overrides, get_dataset_configs
from caps_plugins.engine.training.optim_wrapper import AutocastOptimWrapper
from caps_plugins.engine.training.prepare_config import prepare_training_config


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for count in (10, 40):
        files.write_modelnet(root / f"modelnet{count}", [f"c{n}" for n in range(count)], clouds=80)
    files.write_idx(files.write_idx(root, "MNIST"), "FashionMNIST")
    files.write_cifar(root, 10)
    files.write_cifar(root, 100)
    for write in (
        files.write_svhn,
        files.write_norb,
        files.write_image_directories_and_tars,
        files.write_webdataset,
        files.write_core13,
    ):
        write(root)
    files.write_shapenetpart(root / "shapenetpart")
    files.write_point_folder(root / "PointFolder", clouds=12)
    write_scene_folder(root / "SceneFolder")
    return root


class StopAfterStepHook(Hook):
    priority = "LOWEST"

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.initial_weights = [parameter.clone() for parameter in runner.model.parameters()]

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses = dict(outputs)
        raise KeyboardInterrupt


def save_autoencoder(cfg, path):
    """Write a checkpoint of the autoencoder that the few-label config `cfg` starts from."""
    source = engine.load_config(cfg.load_from.rpartition("/")[2])
    classes = registry.DATASETS.build(cfg.train_dataloader.dataset).metainfo["classes"]
    state_dict = registry.MODELS.build(source.model).state_dict()
    torch.save({"state_dict": state_dict, "meta": {"dataset_meta": {"classes": classes}}}, path)
    return str(path)


@pytest.mark.slow
@pytest.mark.usefixtures("disable_checksums")
@pytest.mark.filterwarnings("ignore:.*no upright tables")
@pytest.mark.parametrize("name", engine.list_configs())
def test_every_shipped_config_takes_a_step(name, data_root, tmp_path):
    """The file runs on mmengine's own Runner, with its optimizer, schedulers and hooks."""
    cfg = Config.fromfile(engine.get_config_path(name), format_python_code=False)
    cfg.merge_from_dict({f"{split}_dataloader.batch_size": 2 for split in ("train", "val", "test")})
    cfg.work_dir, cfg.experiment_name, cfg.log_level = str(tmp_path), uuid4().hex, "ERROR"
    for dataset in get_dataset_configs(cfg):
        if "root" in dataset:  # The other datasets find their subdirectory.
            dataset.root = str(
                data_root / dataset.type
                if dataset.type in ("PointFolder", "SceneFolder")
                else data_root
            )
    if name.endswith(("_imagenet", "_imagenet_tar")):
        cfg.model.network.num_classes = None
    if "mnist" in name or "_scan_" in name:  # So few samples would end a run within its warm-up.
        cfg.train_cfg.max_epochs = max(10, cfg.train_cfg.max_epochs)
    if "pretrained" in cfg.model.network:
        cfg.model.network.pretrained = False
    if name.endswith("pytorch3d") and not find_spec("pytorch3d"):
        cfg.model.reconstruction_loss.backend = "auto"
    if cfg.get("load_from", "").startswith("work_dirs/"):
        cfg.load_from = save_autoencoder(cfg, tmp_path / "autoencoder.pth")

    runner = Runner.from_cfg(cfg)
    runner.register_hook(hook := StopAfterStepHook())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert 0 < hook.losses.pop("loss").item() == pytest.approx(sum(hook.losses.values()).item())
    assert not all(map(torch.equal, runner.model.parameters(), hook.initial_weights))
    assert type(runner.optim_wrapper.optimizer).__name__ == cfg.optim_wrapper.optimizer.type
    assert len(runner.param_schedulers) == len(cfg.param_scheduler)

    loaders = runner.train_dataloader, runner.val_dataloader, runner.test_dataloader
    is_official = "_imagenet" in name  # These report on the official set, and select nothing.
    expected_splits = ["train", "test" if is_official else "val", "test"]
    assert [loader.dataset.split for loader in loaders] == expected_splits
    assert not (is_official and cfg.default_hooks.checkpoint.save_best)
    with torch.no_grad():
        runner.val_evaluator.process(runner.model.eval().val_step(next(iter(loaders[1]))))
    assert cfg.default_hooks.checkpoint.save_best in (None, *runner.val_evaluator.evaluate(2))


def test_prepare_training_config_returns_a_resolved_copy(data_root):
    options = {"train_dataloader.batch_size": 99}
    cfg = engine.load_config("pointcaps_folder", data=data_root / "PointFolder", options=options)
    original = cfg.to_dict()
    prepared = prepare_training_config(cfg).cfg
    assert (prepared.model.network.num_classes, prepared.train_dataloader.drop_last) == (2, False)
    assert cfg.to_dict() == original


def test_validation_split_follows_the_training_split(data_root):
    options = {"train_dataloader.dataset.val_fraction": 0.5}
    cfg = engine.load_config("ncaps_mnist_quick", data=data_root, options=options)
    train, val = (set(registry.DATASETS.build(c).indices) for c in get_dataset_configs(cfg)[:2])
    assert (len(train), len(val), train & val) == (20, 20, set())
    with pytest.raises(ValueError, match="Set val_fraction in train_dataloader"):
        engine.load_config(cfg, options={"val_dataloader.dataset.val_fraction": 0.2})


def test_read_options_follow_the_training_dataset_until_set():
    cfg = engine.load_config("pointcaps_folder", options={"train_dataloader.dataset.up": "y"})
    options = {"train_dataloader.dataset.up": "x", "test_dataloader.dataset.up": "z"}
    apply_overrides(cfg, data=None, options=options)
    assert [dataset.up for dataset in get_dataset_configs(cfg)] == ["x", "x", "z"]


def test_user_config_inherits_a_shipped_config_by_name(tmp_path):
    path = tmp_path / "custom.py"
    base = '_base_ = __import__("caps_plugins").engine.get_config_path("ncaps_demo")'
    path.write_text(f"{base}\ntrain_cfg = dict(max_epochs=77)\n")
    cfg = Config.fromfile(path)
    assert (cfg.train_cfg.max_epochs, cfg.model.network.type) == (77, "NCaps")
    path.write_text('_base_ = "caps_plugins::ncaps/ncaps_demo.py"')
    with pytest.raises(ValueError, match="get_config_path"):
        engine.load_config(path)


def test_torchvision_transforms_have_short_names():
    assert {"ColorJitter", "GaussianBlur", "RandomRotation"} < registry.TRANSFORMS.list_names()
    resize = dict(type="Resize", size=4, interpolation="nearest")
    transform = registry.TRANSFORMS.build(dict(type="RandomApply", transforms=[resize], p=1.0))
    image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
    assert torch.equal(transform(image), v2.Resize(4, v2.InterpolationMode.NEAREST)(image))


def test_network_without_class_count_cannot_be_called():
    network = registry.MODELS.build(dict(type="NCaps", num_classes=None, blocks=[(2, 2, 2)]))
    with pytest.raises(ValueError, match="num_classes=None needs"):
        network(torch.zeros(1, 3, 16, 16))


def test_cloud_batch_moves_to_the_model_device():
    model = registry.MODELS.build(engine.load_config("pointcaps_demo").model).to("meta")
    batch = model.data_preprocessor(collate_clouds([GeneratedClouds()[0]] * 2))["data"]
    assert {tensor.device.type for _, tensor in batch} == {"meta"}
    # Meta tensors have no values, so a step that synchronized with the host would raise.
    sum(model(batch, mode="loss").values()).backward()


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bfloat16", torch.bfloat16), ("gpu", torch.float32)]
)
def test_autocast_precision_on_cpu(precision, dtype):
    layer = torch.nn.Linear(2, 2)
    wrapper = AutocastOptimWrapper(precision, optimizer=torch.optim.SGD(layer.parameters()))
    with wrapper.optim_context(layer):
        assert layer(torch.ones(2)).dtype == dtype
