"""A hook that starts a few-label run from a trained autoencoder."""

from mmengine.hooks import Hook
from mmengine.runner import Runner

from caps_plugins.engine.checkpoint.format import get_class_names, get_state_dict, set_state_dict
from caps_plugins.engine.hooks.model_config import get_dataset_classes
from caps_plugins.engine.hooks.transfer import get_unwrapped_model
from caps_plugins.registry import HOOKS

_DECODER_PREFIX = "network.decoder."


@HOOKS.register_module()
class FrozenEncoderHook(Hook):
    """Let `load_from` name an autoencoder, whose decoder is replaced by the network's `head`.

    All other weights must match. A run without `load_from` is rejected, because it would freeze
    random weights.
    """

    def __init__(self) -> None:
        self.has_loaded = False

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.has_loaded = True
        weights = get_state_dict(checkpoint)
        encoder = {k: v for k, v in weights.items() if not k.startswith(_DECODER_PREFIX)}
        if len(encoder) == len(weights):
            return  # A checkpoint of this run.
        # The class capsules are frozen too, so a new class could never be learned.
        data_classes = get_dataset_classes(runner.train_dataloader.dataset) or ()
        if not set(data_classes) <= set(get_class_names(checkpoint) or ()):
            raise ValueError(
                "The autoencoder in load_from was trained on other classes than this data's."
            )
        head = get_unwrapped_model(runner).network.head
        set_state_dict(checkpoint, encoder | head.state_dict(prefix="network.head."))

    def before_train(self, runner: Runner) -> None:
        if not self.has_loaded:
            raise ValueError(
                "The few-label protocol freezes a trained autoencoder, but load_from names none."
                " Add --cfg-options load_from=WORK_DIR."
            )
