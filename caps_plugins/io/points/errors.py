"""The size limits, and the error that every format raises."""

MAX_POINTS = 1_000_000_000
MAX_BYTES = 100_000_000_000

COLUMNS_HINT = 'Name the columns in a header, or pass --columns (columns=), such as "id x y z".'


class FormatError(ValueError):
    """Invalid file content at an optional 1-based `line`. The caller adds the file's name."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def make_truncation_error(declared_count: int, actual_count: int, unit: str) -> FormatError:
    """Return the error for a file with fewer items (named by `unit`) than it declares."""
    return FormatError(
        f"truncated file: the header declares {declared_count:,} {unit}, but the file contains "
        f"at most {actual_count:,}. Copy or export it again."
    )


def check_count(count: int, unit: str = "points") -> None:
    """Raise FormatError unless `count` is from 0 to `MAX_POINTS`."""
    if not 0 <= count <= MAX_POINTS:
        raise FormatError(f"it has {count:,} {unit}, and the limit is 0 to {MAX_POINTS:,}.")


def check_size(count: int, item_size: int, available_bytes: int, unit: str = "points") -> None:
    """Raise FormatError unless `count` items of `item_size` bytes fit in `available_bytes`."""
    if count * item_size > max(available_bytes, 0):
        raise make_truncation_error(count, max(available_bytes, 0) // item_size, unit)
    check_count(count, unit)
