"""Terminal output: escaping, tables, progress, and one-line errors and warnings."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

PROGRESS_INTERVAL_SECONDS = 10.0  # Between progress lines when standard error is not a terminal.


def escape_control_characters(value: Any) -> str:
    """Return `str(value)` with unprintable characters escaped, so a terminal shows them as text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    """Format `message` as one line. The signature is that of `warnings.formatwarning`."""
    return f"caps: warning: {escape_control_characters(' '.join(str(message).split()))}\n"


def format_error(error: Exception) -> str:
    """Format `error` as one line. Unexpected exception types are named."""
    lines = str(error).strip().splitlines() or [""]
    message = " ".join(line.strip() for line in lines)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}."
    elif "DataLoader worker" in lines[0]:  # The message contains the worker's traceback.
        message = lines[-1].partition(": ")[2]
    elif not isinstance(error, ValueError | OSError | FloatingPointError | ImportError):
        message = f"{type(error).__name__}: {message} (--debug shows the traceback)"
    return f"caps: error: {escape_control_characters(message)}"


def format_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """Format numbers as aligned columns.

    Args:
        title: The heading of the first column, which has the row names.
        rows: Values by row name and then by column name. Every row has the same columns.
    """
    column_names = list(next(iter(rows.values())))
    lines = [[title, *column_names]]
    for name, row in rows.items():
        values = (row[column] for column in column_names)
        cells = [str(value) if type(value) is int else f"{value:.2f}" for value in values]
        lines.append([escape_control_characters(name), *cells])
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
        for name, *cells in lines
    )


def track_progress(files: Sequence[Any]) -> Iterator[Any]:
    """Yield `files` while reporting progress on standard error."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        yield from tqdm(files, unit="file", leave=False)
        return
    last_report_time = time.monotonic()
    for index, file in enumerate(files):
        if time.monotonic() - last_report_time >= PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            print_line(f"caps: {index} of {len(files)} files read", sys.stderr)
        yield file


def print_line(line: str, stream: TextIO) -> None:
    """Print `line` to `stream` without buffering, above any progress bar."""
    from tqdm import tqdm

    if stream.isatty():
        tqdm.write(line, stream)
    else:
        print(line, file=stream, flush=True)
