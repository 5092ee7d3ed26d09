"""The bytes of a file of results: Parquet, whose metadata names the format and the model.

A damaged file, or one of another program, is told without pyarrow, which `vispipe run` may lack.
"""

import io
from collections.abc import Mapping
from typing import IO, Any

from vispipe.jobs.storage import shards
from vispipe.jobs.storage.layout import RESULTS_FORMAT_VERSION, Line, StoredModel

# How the line of a success begins until its row has a place in a file.
UNPLACED = b'{"shard":"",'
_VERSION_KEY = "vispipe_format_version"
_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # the footer's length, and the magic


def placed(name: str, crc: int) -> bytes:
    """Return what replaces UNPLACED in the lines of a file, with `%d` for the row."""
    return f'{{"shard":"{name}","crc32":{crc},"row":%d,'.encode()


def metadata(fingerprint: str, model: StoredModel) -> dict[str, str]:
    return {
        _VERSION_KEY: str(RESULTS_FORMAT_VERSION),
        "vispipe_fingerprint": fingerprint,
        "vispipe_model_fingerprint": model.fingerprint,
    }


def encode(table: Any, metadata: Mapping[str, str]) -> memoryview:
    """Return the file for an Arrow table. pyarrow frees the GIL meanwhile."""
    import pyarrow as pa
    from pyarrow import parquet

    sink = pa.BufferOutputStream()
    parquet.write_table(
        table.replace_schema_metadata(metadata),
        sink,
        compression="zstd",
        # For vectors, a dictionary and statistics cost most of the time and save nothing.
        use_dictionary=False,
        write_statistics=[field.name for field in table.schema if not field.type.num_fields],
    )
    return memoryview(sink.getvalue())


def opened(file: IO[bytes]) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file)


def decode(data: bytes) -> Any:
    """Return a file's Arrow table."""
    import pyarrow as pa

    return opened(pa.BufferReader(data)).read(use_threads=False).replace_schema_metadata()


def serialized(table: Any) -> Any:
    """Return a table as one buffer, which shares no memory with a model's arrays."""
    import pyarrow as pa

    sink = pa.MockOutputStream()
    _write_stream(table, sink)
    buffer = pa.allocate_buffer(sink.size())  # one that grew as needed would be up to twice this
    _write_stream(table, pa.FixedSizeBufferWriter(buffer))
    return buffer


def _write_stream(table: Any, sink: Any) -> None:
    from pyarrow import ipc

    with ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def deserialized(buffer: Any) -> Any:
    from pyarrow import ipc

    return ipc.open_stream(buffer).read_all()


def is_vispipes(file: IO[bytes]) -> bool:
    """Return whether a file ends with a footer that has vispipe's metadata."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _TRAILER_BYTES, 0))
    trailer = file.read()
    start = size - _TRAILER_BYTES - int.from_bytes(trailer[:4], "little")
    if not trailer.endswith(_MAGIC) or start < 0:
        return False
    file.seek(start)
    return _VERSION_KEY.encode() in file.read()


def is_whole(file: IO[bytes], size: int, crc: int | None) -> bool:
    """Return whether a file has this checksum or, without one, its footer."""
    return is_vispipes(file) if crc is None else shards.is_whole(file, size, crc)


def has_rows_after(data: bytes, line: Line) -> bool:
    """Return whether a file is intact, and goes on after the row of a line of the manifest."""
    if shards.checksum([data]) != line.crc32:
        return False
    return bool(opened(io.BytesIO(data)).metadata.num_rows > (line.row or 0) + 1)
