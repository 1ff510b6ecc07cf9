"""The handler of each subcommand: it calls the engine and prints the result."""

import json
import sys
import textwrap
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from caps_plugins import engine, zoo
from caps_plugins.cli import prediction_formats
from caps_plugins.cli.garbage_collection import pause_garbage_collection
from caps_plugins.cli.terminal import (
    escape_control_characters,
    format_error,
    format_table,
    print_line,
    track_progress,
)
from caps_plugins.distributed import get_rank

_TABLE_SCORE_COUNT = 3


def _parse_config_options(args: Namespace) -> dict[str, Any]:
    options = engine.parse_options(args.cfg_options)
    split = "test" if args.command == "test" else "train"
    for name in ("label_field", "ignore_labels"):
        if (value := getattr(args, name, None)) is not None:
            options[f"{split}_dataloader.dataset.{name}"] = value
    return options


def _get_predictor_options(args: Namespace) -> dict[str, Any]:
    return {"up": args.up, "columns": args.columns, "config": args.config, "device": args.device}


def _run_demo(args: Namespace) -> None:
    result = engine.demo(
        args.work_dir,
        options=_parse_config_options(args),
        device=args.device,
        on_start=lambda name: print(f"\n{name}", flush=True),
    )
    print()
    for name, accuracy in result.accuracies.items():
        print(f"{name}: {accuracy:.1f}% held-out accuracy")
    print(f"Inputs, routed parts and reconstructions: {result.figure_path}")


def _run_train(args: Namespace) -> None:
    work_dir = engine.train(
        args.config,
        data=args.data,
        work_dir=args.work_dir,
        resume=args.resume,
        download=args.download,
        device=args.device,
        options=_parse_config_options(args),
    )
    _print_next_step(work_dir)


def _run_finetune(args: Namespace) -> None:
    work_dir = engine.finetune(
        args.model,
        data=args.data,
        work_dir=args.work_dir,
        freeze=args.freeze,
        resume=args.resume,
        device=args.device,
        options=_parse_config_options(args),
    )
    _print_next_step(work_dir)


def _print_next_step(work_dir: Path) -> None:
    if get_rank() == 0:
        print(f"Done. Test it with: caps test {work_dir}")


def _run_test(args: Namespace) -> None:
    from caps_plugins.engine.evaluation.report import check_figure_path

    if args.out:
        check_figure_path(args.out, overwrite=args.overwrite)
    with redirect_stdout(sys.stderr):  # Standard output is reserved for the result.
        report = engine.evaluate(
            args.model,
            data=args.data,
            config=args.config,
            options=_parse_config_options(args),
            device=args.device,
            topk=args.top,
        )
    if get_rank() != 0:
        return
    if args.json:
        print(json.dumps({**report.metrics, "per_class": report.per_class}))
    else:
        print("\n".join(f"{name}: {value:.2f}" for name, value in report.metrics.items()))
        if report.per_class:
            print(f"\n{format_table('class', report.per_class)}")

    if args.out:
        if not report.names:
            raise ValueError(f"--out needs a confusion matrix, but {args.model} defines none.")
        report.draw(args.out, overwrite=args.overwrite)
        print(f"Confusion matrix: {args.out}", file=sys.stderr)
    elif report.work_dir and report.names and not args.json:
        from caps_plugins.viz.confusion import is_confusion_figure

        figure_path = report.work_dir / "confusion.png"
        try:  # An earlier figure is replaced, but a user's file with this name is not.
            report.draw(figure_path, overwrite=args.overwrite or is_confusion_figure(figure_path))
            print(f"Confusion matrix: {figure_path}", file=sys.stderr)
        except OSError as error:
            message = f"The confusion matrix was not saved: {error} See --out."
            warnings.warn(message, stacklevel=1)


def _run_labeling(args: Namespace) -> int:
    if args.top or args.parts or args.embedding or args.category:
        raise ValueError("--out cannot be combined with --top, --parts, --embedding or --category.")

    def print_result(result: Any) -> None:
        if isinstance(result, engine.Failure):
            print_line(format_error(result.error), sys.stderr)
        else:
            print_line(escape_control_characters(result), sys.stdout)

    options = {**_get_predictor_options(args), "overwrite": args.overwrite}
    results = engine.label_scans(
        args.model, args.files, args.out, on_result=print_result, **options
    )
    return int(any(isinstance(result, engine.Failure) for result in results))


def _run_predict(args: Namespace) -> int:
    if args.out is not None:
        return _run_labeling(args)
    with ExitStack() as startup:  # The imports end with the first result.
        startup.enter_context(pause_garbage_collection())
        return _print_predictions(args, on_result=startup.close)


def _print_predictions(args: Namespace, on_result: Callable[[], None]) -> int:
    """Print the files' predictions, calling `on_result` for each, and return the exit status."""
    predictor = engine.Predictor(args.model, **_get_predictor_options(args))
    if not args.up and (up := predictor.input.read_options.get("up", "z")) != "z":
        notice = f"caps: using {up} as the up axis, as in training. Pass --up to change it."
        print_line(notice, sys.stderr)
    files = predictor.find_files(args.files)
    score_count = args.top or (None if args.json or args.csv else _TABLE_SCORE_COUNT)
    failure_count = 0

    def iterate_records() -> Iterator[prediction_formats.Record]:
        nonlocal failure_count
        results = predictor.stream(track_progress(files), parts=args.parts, category=args.category)
        for result in results:
            on_result()
            if isinstance(result, engine.Failure):
                failure_count += 1
                print_line(format_error(result.error), sys.stderr)
            else:
                yield prediction_formats.make_record(result, score_count, args.embedding)

    if args.json:
        lines = prediction_formats.format_json_lines(iterate_records())
    elif args.csv:
        lines = prediction_formats.format_csv_lines(iterate_records(), predictor.classes)
    else:
        lines = prediction_formats.format_table_lines(iterate_records(), files, predictor.classes)
    for line in lines:
        print_line(line, sys.stdout)
    return 1 if failure_count else 0


def _run_export(args: Namespace) -> None:
    options = {"half": args.half, "config": args.config, "overwrite": args.overwrite}
    print(engine.export(args.model, args.out, **options))


def _run_show(args: Namespace) -> None:
    options = _get_predictor_options(args)
    for path in engine.show(args.model, args.file, args.out, overwrite=args.overwrite, **options):
        print(path)


def _run_corruption_suites(args: Namespace) -> None:
    from caps_plugins.engine.evaluation.corruption_suites import evaluate_corruptions

    with redirect_stdout(sys.stderr):
        results = evaluate_corruptions(
            args.model, suites=args.suites, data=args.data, config=args.config, device=args.device
        )
    tables = (format_table(suite, rows) for suite, rows in results.items())
    print(json.dumps(results) if args.json else "\n\n".join(tables))


def _run_robustness(args: Namespace) -> None:
    if args.suites:
        return _run_corruption_suites(args)
    with redirect_stdout(sys.stderr):
        results = engine.robustness(
            args.model,
            data=args.data,
            out=args.out,
            config=args.config,
            device=args.device,
            overwrite=args.overwrite,
        )
    tables = []
    for corruption, rows in results.items():
        severity, *metrics = rows[0]
        table_rows = {f"{row[severity]:g}": {name: row[name] for name in metrics} for row in rows}
        tables.append(format_table(f"{corruption} {severity}", table_rows))
    print(json.dumps(results) if args.json else "\n\n".join(tables))
    if args.out:
        print(f"Figure: {args.out}", file=sys.stderr)


def _run_benchmark(args: Namespace) -> None:
    for line in engine.benchmark(device=args.device, sections=args.sections):
        print(line, flush=True)


def _run_list(args: Namespace) -> None:
    for module_name in args.imports:
        import_module(module_name)
    sections = {
        "configs": list(engine.list_configs()),
        "zoo": zoo.list_models(),
        **engine.list_components(),
    }
    for title, names in sections.items():
        print(f"{title}:\n{textwrap.indent(textwrap.fill(', '.join(names), 96), '  ')}")


def _run_config(args: Namespace) -> None:
    config = engine.load_config(args.config, data=args.data, options=_parse_config_options(args))
    print(config.pretty_text, end="")


# A handler returns the exit status, or `None` for 0.
COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "benchmark": _run_benchmark,
    "config": _run_config,
    "demo": _run_demo,
    "export": _run_export,
    "finetune": _run_finetune,
    "list": _run_list,
    "predict": _run_predict,
    "robustness": _run_robustness,
    "show": _run_show,
    "test": _run_test,
    "train": _run_train,
}
