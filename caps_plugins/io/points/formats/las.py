"""LAS and LAZ through laspy, with checks of the header counts that it does not validate."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from caps_plugins.io.points.cloud import (
    RawCloud,
    convert_colors,
    infer_color_bit_depth,
    make_degrees_error,
)
from caps_plugins.io.points.errors import FormatError, check_count, check_size
from caps_plugins.io.points.text.column_names import COLOR, POSITION

if TYPE_CHECKING:
    from laspy import LasHeader, LasReader, ScaleAwarePointRecord

_MIN_HEADER_BYTES, _MIN_RECORD_BYTES = 227, 54  # Bytes.
_MODEL_TYPE_KEY, _GEOGRAPHIC = 1024, 2  # A GeoTIFF key and its value for degrees.
_CHUNK_BYTES = 1 << 23
_POINTWISE, _LAYERED = 1, 3  # LASzip's compressors without chunks, and for LAS 1.4's points.


def read_las(path: Path, include_fields: bool) -> RawCloud:
    """Read all points of `path`, with scaled and offset float64 coordinates."""
    with _open_las(path, include_fields) as reader:
        chunk_size = _CHUNK_BYTES // reader.header.point_format.size
        chunks = [_convert_points(p, include_fields) for p in _iterate_points(reader, chunk_size)]
    arrays = {
        name: np.concatenate([getattr(chunk, name) for chunk in chunks])
        for name in ("pos", "colors", "withheld_mask")
        if getattr(chunks[0], name) is not None
    }
    fields = {name: np.concatenate([c.fields[name] for c in chunks]) for name in chunks[0].fields}
    return RawCloud(**arrays, fields=fields)


def read_las_chunks(path: Path, chunk_size: int, include_fields: bool) -> Iterator[RawCloud]:
    """Yield at most `chunk_size` points at a time, with one color scale for the whole file."""
    bit_depth = 8
    with _open_las(path, include_fields=False) as reader:
        has_colors = "red" in reader.header.point_format.dimension_names
        for points in _iterate_points(reader, 100_000) if has_colors else ():
            max_value = max(np.max(points[name], initial=0) for name in COLOR)
            if (bit_depth := max(bit_depth, infer_color_bit_depth(max_value))) == 16:
                break
    with _open_las(path, include_fields) as reader:
        for points in _iterate_points(reader, chunk_size):
            chunk = _convert_points(points, include_fields)
            if chunk.colors is not None:
                chunk.colors = convert_colors(chunk.colors, bit_depth)
            yield chunk


def read_las_schema(path: Path) -> tuple[int, list[str]]:
    """Return the point count and the dimension names in the header of `path`."""
    with _open_las(path, include_fields=False) as reader:
        return reader.header.point_count, list(reader.header.point_format.dimension_names)


def copy_las(source: Path, destination: Path, records: np.ndarray) -> None:
    """Stream a copy of a LAS or LAZ file, with the fields of `records` as extra dimensions."""
    import laspy

    with _open_las(source, include_fields=True) as reader, destination.open("wb") as file:
        header = deepcopy(reader.header)
        if header.point_format.has_waveform_packet and header.start_of_waveform_data_packet_record:
            raise FormatError("its embedded waveforms cannot be copied. Export it without them.")
        for vlrs in filter(None, (header.vlrs, header.evlrs)):
            # A COPC index contains byte offsets that are invalid in the copy.
            vlrs[:] = [vlr for vlr in vlrs if vlr.user_id != "copc"]
        names = records.dtype.names or ()
        header.add_extra_dims([laspy.ExtraBytesParams(n, records.dtype[n]) for n in names])
        is_compressed = destination.suffix.lower() == ".laz"
        with laspy.LasWriter(
            file, header, is_compressed, laspy.LazBackend.Lazrs, encoding_errors="ignore"
        ) as writer:
            start = 0
            for points in reader.chunk_iterator(_CHUNK_BYTES // header.point_format.size):
                parts = (points.array, records[start : start + len(points)])
                rows = np.hstack([part.view(np.uint8).reshape(len(points), -1) for part in parts])
                array = rows.ravel().view(header.point_format.dtype())
                writer.write_points(laspy.PackedPointRecord(array, header.point_format))
                start += len(points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)


@contextmanager
def _open_las(path: Path, include_fields: bool) -> Iterator["LasReader"]:
    """Validate and open `path`. Without `include_fields`, unused LAZ layers are not decoded."""
    import laspy

    size = path.stat().st_size
    with path.open("rb") as file:
        _check_header(file.read(_MIN_HEADER_BYTES), size)
        file.seek(0)
        layer = laspy.DecompressionSelection
        geometry = layer.XY_RETURNS_CHANNEL | layer.Z | layer.RGB | layer.FLAGS
        reader = laspy.LasReader(
            file,
            # The parallel backend's threads do not exist in a forked data loader worker.
            laz_backend=laspy.LazBackend.Lazrs,
            read_evlrs=False,
            decompression_selection=layer.all() if include_fields else geometry,
        )
        header, start = reader.header, reader.header.offset_to_point_data
        end = size
        if header.number_of_evlrs:
            end = header.start_of_first_evlr
            check_size(header.number_of_evlrs, _MIN_RECORD_BYTES, size - end, "extended records")
            header.read_evlrs(file)
        if not header.are_points_compressed:
            end = header.start_of_waveform_data_packet_record or end
            available_bytes = (min(end, size) if end >= start else size) - start
            check_size(header.point_count, header.point_format.size, available_bytes)
            file.seek(start + header.point_count * header.point_format.size)
            if start + available_bytes - file.tell() >= header.point_format.size and any(
                file.read(header.point_format.size)
            ):
                raise FormatError(f"it has more than the {header.point_count:,} declared points.")
        elif header.point_count:
            _check_chunks(file, header, size)
        file.seek(start)
        _check_not_geographic_crs(header)
        yield reader


def _iterate_points(reader: "LasReader", chunk_size: int) -> Iterator["ScaleAwarePointRecord"]:
    """Yield chunks of points, or one empty chunk for a file without points."""
    import laspy

    if not reader.header.point_count:
        yield laspy.ScaleAwarePointRecord.zeros(0, header=reader.header)
    else:
        yield from reader.chunk_iterator(chunk_size)


def _convert_points(points: "ScaleAwarePointRecord", include_fields: bool) -> RawCloud:
    names = list(points.point_format.dimension_names)
    cloud = RawCloud(np.stack([points.x, points.y, points.z], axis=1))
    cloud.withheld_mask = np.asarray(points.withheld, bool)
    if "red" in names:
        cloud.colors = np.stack([points[name] for name in COLOR], axis=1)
    if include_fields:  # The first three dimensions are the unscaled integer coordinates.
        cloud.fields = dict(zip(POSITION, cloud.pos.T, strict=True))
        cloud.fields |= {name: np.asarray(points[name]) for name in names[3:]}
    return cloud


def _check_not_geographic_crs(header: "LasHeader") -> None:
    """Raise FormatError if the coordinate reference system and the bounds indicate degrees."""
    if np.abs([header.mins[:2], header.maxs[:2]]).max() > 360:
        return
    for vlr in [*header.vlrs, *(header.evlrs or ())]:
        wkt = getattr(vlr, "string", "").upper()
        keys = {key.id: key.value_offset for key in getattr(vlr, "geo_keys", ())}
        if ("GEOGC" in wkt and "PROJC" not in wkt) or keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC:
            raise make_degrees_error()


def _check_header(head: bytes, size: int) -> None:
    if not head.startswith(b"LASF"):
        raise FormatError(f"expected it to start with LASF, got {head[:4]!r}. Check its suffix.")
    start, records = struct.unpack_from("<II", head.ljust(_MIN_HEADER_BYTES), 96)
    if not _MIN_HEADER_BYTES <= start <= size:
        raise FormatError("truncated file: it ends before the first point.")
    check_size(records, _MIN_RECORD_BYTES, start, "records")


def _check_chunks(file: BinaryIO, header: "LasHeader", size: int) -> None:
    """Check that the chunk table at the end of a LAZ file is complete and covers every point."""
    import lazrs

    def read_integer(offset: int, width: int) -> int:
        file.seek(offset)
        return int.from_bytes(file.read(width), "little", signed=True)

    record = header.vlrs[header.vlrs.index("LasZipVlr")]
    settings, start = record.record_data, header.offset_to_point_data
    check_count(header.point_count)
    if settings[0] == _POINTWISE:  # lazrs panics unless the unused chunk size covers the file.
        record.record_data = settings[:12] + struct.pack("<I", header.point_count) + settings[16:]
        return
    table_offset = read_integer(start, 8)
    table_offset = (
        read_integer(size - 8, 8) if table_offset == -1 else table_offset
    )  # Written to a stream.
    max_chunks = (table_offset - start) // header.point_format.size + 1
    # lazrs allocates for the chunks, and ends the process if it cannot.
    if (
        not start < table_offset <= size - 8
        or not 0 <= read_integer(table_offset + 4, 4) <= max_chunks
    ):
        raise FormatError("truncated file: its chunk table is missing. Copy it again.")
    file.seek(start)
    chunks = lazrs.read_chunk_table(file, lazrs.LazVlr(settings))
    check_size(header.point_count, 1, sum(points for points, _ in chunks))
    if settings[0] == _LAYERED:  # It also allocates for each layer of a chunk.
        point_format, offset = header.point_format, start + 8
        optional = {"red", "nir", "wavepacket_index"} & set(point_format.standard_dimension_names)
        layers = 9 + len(optional) + point_format.num_extra_bytes
        for _, length in chunks:
            file.seek(
                offset + point_format.size + 4
            )  # After the first point, and the number of points.
            sizes = np.frombuffer(file.read(min(4 * layers, length)), "<u4")
            offset += length
            if offset > size or sizes.sum() > length:
                raise FormatError(
                    "a chunk declares more bytes than it contains. Copy the file again."
                )
