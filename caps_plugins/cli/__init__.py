"""The `caps` command. Each subcommand is one call into `caps_plugins.engine`."""

import atexit
import os
import sys
import warnings
from collections.abc import Sequence

from caps_plugins.cli.commands import COMMANDS
from caps_plugins.cli.garbage_collection import skip_final_collection
from caps_plugins.cli.parser import build_parser
from caps_plugins.cli.terminal import format_error, format_warning
from caps_plugins.progress import show_progress

# Warnings that a normal run raises and a user cannot act on, as (message, category, module).
_DEPENDENCY_WARNINGS = (
    # PyG calls torch.jit.script on import. Older torch versions use DeprecationWarning.
    (r"`torch\.jit\.script` is (deprecated|not supported)", Warning, r"torch\.jit\."),
    # A progress bar's lock selects Python's default start method before the Runner sets its own.
    (r"Multi-processing start method `fork` is different", UserWarning, r"mmengine\."),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    args = build_parser().parse_args(argv)
    if argv is None and args.command == "predict":
        atexit.register(skip_final_collection)
    for message, category, module in _DEPENDENCY_WARNINGS:
        warnings.filterwarnings("ignore", message, category, module)
    original_formatter = warnings.formatwarning
    if not args.debug:
        warnings.formatwarning = format_warning
    try:
        with show_progress():
            return COMMANDS[args.command](args) or 0
    except KeyboardInterrupt:
        advice = " Completed epochs are saved: add --resume to continue."
        print(f"caps: interrupted.{advice if 'resume' in args else ''}", file=sys.stderr)
        return 130
    except Exception as error:
        if args.debug:
            raise
        if isinstance(error, BrokenPipeError) and args.command != "train":  # Piped to `head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(format_error(error), file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = original_formatter
