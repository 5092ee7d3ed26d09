"""Streams the members of tar and zip files. Whatever cannot be read comes out as an error."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from vispipe.base.errors import InputError
from vispipe.base.files import MAX_FILE_BYTES
from vispipe.sources import urls

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_PIECE_BYTES = 16 << 20

Member = tuple[str, bytes | InputError]
_Wanted = Callable[[str], bool]


def is_archive(file: str) -> bool:
    return plain_name(file).endswith(SUFFIXES)


def plain_name(file: str) -> str:
    """In lower case and with no query, to tell its kind by."""
    return (file.partition("?")[0] if urls.is_web(file) else file).lower()


def members(archive: str, suffixes: tuple[str, ...]) -> Iterator[Member]:
    """Each as `ARCHIVE/NAME`. A fault of the whole archive comes last, under its own name."""

    def is_wanted(name: str) -> bool:
        parts = [part for part in name.split("/") if part not in (".", "..")]
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
        return name.lower().endswith(suffixes) and not is_hidden

    is_zip, last = plain_name(archive).endswith(".zip"), None
    try:
        with (
            urls.open_url(archive, is_zip) if urls.is_url(archive) else open(archive, "rb") as file
        ):
            for last, data in (_zip if is_zip else _tar)(file, is_wanted):
                yield f"{archive}/{last.removeprefix('./')}", data
    except Exception as error:  # each decompressor and file system has its own
        if last is None and (cause := getattr(error, "strerror", None)):
            yield archive, InputError(cause)
        else:
            lost = "nothing" if last is None else f"nothing after {last}"
            yield archive, InputError(f"{_cause(error)}; {lost} could be read")
    else:
        if last is None:
            yield (
                archive,
                InputError(f"the archive holds no input: no name ends in {', '.join(suffixes)}"),
            )


def read_all(file: IO[bytes], size: int | None) -> bytes:
    """In pieces, so that a false `size` allocates nothing."""
    pieces: list[bytes] = []
    total = 0
    while max(total, size or 0) <= MAX_FILE_BYTES:
        if not (piece := file.read(min(size or _PIECE_BYTES, _PIECE_BYTES))):
            return b"".join(pieces)
        pieces.append(piece)
        total += len(piece)
    found = f"{size:,}" if size else f"over {MAX_FILE_BYTES:,}"
    raise InputError(f"the file has {found} bytes; the limit is {MAX_FILE_BYTES:,}")


def _cause(error: Exception) -> str:
    return f"the archive is truncated or damaged: {str(error) or type(error).__name__}"


def _zip(file: IO[bytes], is_wanted: _Wanted) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if is_wanted(entry.filename):
                yield entry.filename, _zip_member(archive, entry)


def _zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes | InputError:
    if entry.flag_bits & 1:
        return InputError("the member is encrypted")
    try:
        with archive.open(entry) as member:
            return read_all(member, entry.file_size)
    except InputError as error:
        return InputError(error.cause)
    except Exception as error:
        return InputError(f"the member cannot be read: {error}")


class _Header(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the archive's end, and would lose the rest."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        start = archive.fileobj.tell()
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            is_padding = str(error) == "end of file header"
            is_end = archive.fileobj.tell() == start == getattr(archive, "padded_to", None)
            if is_padding:
                archive.padded_to = archive.fileobj.tell()
            if is_padding or is_end:
                raise
            raise tarfile.ReadError(f"{error} at byte {start:,}") from None


class _Unpacked:
    """A tar's bytes. tarfile's own decompression checks no checksum and reads only one part."""

    def __init__(self, file: Any) -> None:
        buffered = io.BufferedReader(file)
        start = buffered.peek(8)
        unpack = next((f for magic, f in _COMPRESSIONS.items() if start.startswith(magic)), None)
        self.stream, self.has_ended = unpack(buffered) if unpack else buffered, False

    def read(self, size: int) -> bytes:
        if self.has_ended:  # tarfile would go on skipping through a false size
            raise EOFError("unexpected end of data")
        data = self.stream.read1(size)  # unlike `read`, it gives all that precedes a fault
        self.has_ended = not data
        return data


def _tar(file: IO[bytes], is_wanted: _Wanted) -> Iterator[Member]:
    source: Any = _Unpacked(file)
    # Going on past zeros reaches the checksum, and archives that were joined with `cat`.
    with tarfile.open(
        fileobj=source, mode="r|", bufsize=1 << 16, tarinfo=_Header, ignore_zeros=True
    ) as archive:
        for entry in archive:
            vars(archive)["members"].clear()  # it would keep every header
            if not entry.isdir() and is_wanted(entry.name):
                yield from _tar_member(archive, entry)


def _tar_member(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Iterator[Member]:
    if not entry.isfile() or (member := archive.extractfile(entry)) is None:
        yield entry.name, InputError("the member is a link or a device, with no data of its own")
        return
    try:
        yield entry.name, read_all(member, entry.size)
    except InputError as error:
        yield entry.name, InputError(error.cause)
    except Exception as error:
        yield entry.name, InputError(_cause(error))
        raise
