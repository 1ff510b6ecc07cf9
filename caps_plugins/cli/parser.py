"""The arguments of the `caps` command."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from caps_plugins import __version__

_CONFIG_HELP = "a config file, or the name of a shipped config (see `caps list`)"
_MODEL_HELP = "a work directory, a checkpoint, an export, or a zoo name (see `caps list`)"
_RESUME_HELP = "continue the run in the work directory, with its own data and options"
_DEVICE_HELP = "cpu, cuda, cuda:N, or auto for CUDA if it is available"

# Options that several commands share, as arguments of `add_argument`.
_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--data": {"metavar": "DIR", "help": "the dataset's directory"},
    "--cfg-options": {
        "nargs": "+",
        "action": "extend",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "config overrides, such as train_cfg.max_epochs=5",
    },
    "--config": {"help": "the training config, if it uses components that you registered"},
    "--device": {"help": f"{_DEVICE_HELP} (default: auto)"},
    "--overwrite": {"action": "store_true", "help": "replace existing output"},
    "--up": {"choices": ("x", "y", "z"), "help": "the files' up axis (default: as in training)"},
    "--columns": {
        "metavar": "NAMES",
        "help": 'the columns of a headerless point table, such as "x y z nx ny nz"',
    },
    "--label-field": {
        "metavar": "NAME",
        "help": "the field with a scan's labels (default: label, labels, class or classification)",
    },
    "--json": {"action": "store_true", "help": "print one JSON object"},
}


def build_parser() -> ArgumentParser:
    """Return the parser of `caps`. The parsed `command` is the subcommand's name."""
    parser = ArgumentParser(prog="caps", description="Train, test and use capsule networks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_training_commands(commands)
    _add_model_commands(commands)
    _add_information_commands(commands)
    return parser


def _add_command(commands: Any, name: str, summary: str, shared_options: str) -> ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    command = commands.add_parser(name, help=summary, description=description)
    for option in shared_options.split():
        command.add_argument(option, **_SHARED_OPTIONS[option])
    command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return command


def _add_model_command(
    commands: Any, name: str, summary: str, shared_options: str
) -> ArgumentParser:
    command = _add_command(commands, name, summary, f"--config {shared_options}")
    command.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    return command


def _add_training_commands(commands: Any) -> None:
    summary = "train two small models on generated data and plot their outputs"
    demo = _add_command(commands, "demo", summary, "--cfg-options --device")
    demo.add_argument(
        "--work-dir",
        metavar="DIR",
        default="work_dirs/demo",
        help="the output directory, numbered if it is in use (default: %(default)s)",
    )

    summary = "train a model from a config"
    train = _add_command(commands, "train", summary, "--data --cfg-options --device --label-field")
    train.add_argument("config", metavar="CONFIG", help=_CONFIG_HELP)
    train.add_argument(
        "--work-dir", metavar="DIR", help="the output directory (default: work_dirs/<config name>)"
    )
    train.add_argument(
        "--ignore-label",
        dest="ignore_labels",
        type=int,
        nargs="+",
        action="extend",
        metavar="N",
        help="label IDs of scans that are neither learned nor scored",
    )
    train.add_argument("--resume", action="store_true", help=_RESUME_HELP)
    train.add_argument(
        "--download", action="store_true", help="let torchvision download the dataset into --data"
    )

    summary = "fine-tune a trained model on your own classes"
    finetune = _add_command(commands, "finetune", summary, "--cfg-options --device")
    finetune.add_argument(
        "model",
        metavar="MODEL",
        help="a work directory, a checkpoint, an export, a zoo name, or a timm name",
    )
    finetune.add_argument("--data", required=True, **_SHARED_OPTIONS["--data"])
    finetune.add_argument(
        "--work-dir", metavar="DIR", help="the output directory (default: under work_dirs/)"
    )
    finetune.add_argument("--resume", action="store_true", help=_RESUME_HELP)
    finetune.add_argument("--freeze", action="store_true", help="train only the classifier head")


def _add_model_commands(commands: Any) -> None:
    summary = "evaluate a trained model on the test split"
    options = "--data --cfg-options --device --json --overwrite --label-field"
    test = _add_model_command(commands, "test", summary, options)
    test.add_argument(
        "--top", type=_parse_positive_integer, metavar="K", help="also report top-K accuracy"
    )
    test.add_argument(
        "--out",
        metavar="FILE",
        help="a .png, .svg or .pdf file for the confusion matrix (default: confusion.png in the"
        " model's work directory, if it has one and --json is not given)",
    )

    summary = "classify or segment point files or images"
    predict = _add_model_command(commands, "predict", summary, "--up --columns --overwrite")
    predict.add_argument("files", nargs="+", metavar="FILE", help="files, or directories to search")
    output_format = predict.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print one JSON array")
    output_format.add_argument("--csv", action="store_true", help="print CSV")
    output_format.add_argument(
        "--out",
        metavar="DIR",
        help="for a scene model: copy each file here, with the fields prediction and confidence",
    )
    predict.add_argument(
        "--top",
        type=_parse_positive_integer,
        metavar="K",
        help="the number of scores to print (default: 3 in a table, otherwise all)",
    )
    predict.add_argument("--parts", action="store_true", help="add the part of each point")
    predict.add_argument("--embedding", action="store_true", help="add the embedding")
    predict.add_argument(
        "--category", metavar="CLASS", help="segment as this class instead of the predicted one"
    )

    summary = "export a trained model as safetensors or ONNX"
    export = _add_model_command(commands, "export", summary, "--overwrite")
    export.add_argument("out", metavar="OUT", help="a new directory, or a .onnx file")
    export.add_argument("--half", action="store_true", help="store the weights as float16")

    summary = "plot a model's output for a point file or an image"
    show = _add_model_command(commands, "show", summary, "--up --columns --overwrite")
    show.add_argument("file", metavar="FILE", help="a point file or an image")
    show.add_argument(
        "--out",
        metavar="PATH",
        help="a directory (default: work_dirs/show), or one .png, .html or .ply file",
    )
    for command in (predict, show):
        command.add_argument("--device", default="cpu", help=f"{_DEVICE_HELP} (default: cpu)")

    summary = "evaluate a model on corrupted test clouds or transformed test images"
    options = "--data --device --json --overwrite"
    robustness = _add_model_command(commands, "robustness", summary, options)
    experiment = robustness.add_mutually_exclusive_group()
    experiment.add_argument("--out", metavar="FILE", help="a .png, .svg or .pdf file for a figure")
    experiment.add_argument(
        "--suite",
        dest="suites",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="for clouds: upright, rotated or modelnet_c, instead of noise and outliers",
    )


def _add_information_commands(commands: Any) -> None:
    summary = "verify and time the kernels and training steps on this machine"
    benchmark = _add_command(commands, "benchmark", summary, "--device")
    benchmark.add_argument(
        "--section",
        dest="sections",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the sections to run (default: all)",
    )

    summary = "list the configs, the zoo and the registered components"
    _add_command(commands, "list", summary, "").add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import a module that registers your own components",
    )

    summary = "print a config with its base configs merged in"
    config = _add_command(commands, "config", summary, "--data --cfg-options")
    config.add_argument("config", metavar="CONFIG", help=_CONFIG_HELP)


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)
