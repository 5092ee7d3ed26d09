"""Streams the members of tar and zip files. Whatever cannot be read comes out as an error."""

import itertools
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import IO, Any, Literal, Self

from vispipe.base.errors import InputError, ResourceError, attempt
from vispipe.base.files import check_file_size, read_all
from vispipe.sources import streams, urls
from vispipe.sources.selection import Entry, Selection

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
MAX_HEADER_BYTES = 1 << 20
MAX_HOLE_BYTES = 64 << 20
_MAX_HOLE_RATIO = 1000  # about what gzip can reach
_EXTENDED = (b"L", b"K", b"x", b"X", b"g")  # the types of GNU's long names and of pax headers

# Each file in an archive: its name, its first byte, and a function that reads it before the next.
_Listing = Generator[tuple[str, int, Callable[[], bytes]], None, None]


def is_archive(file: str) -> bool:
    return urls.plain_name(file).endswith(SUFFIXES)


def members(
    archive: str, selection: Selection, offset: int = 0, given: int = 0, last: str | None = None
) -> Generator[Entry, None, None]:
    """Yield each member as `ARCHIVE/NAME`, and then any fault of the whole under its own name.

    A second reading passes over the members that were `given` already, up to the name `last`.
    """
    is_zip, prefix = urls.plain_name(archive).endswith(".zip"), f"{archive}/"
    try:
        with (
            streams.opened(archive, is_zip) as file,
            closing(_zip(file) if is_zip else _tar(file, offset)) as listing,
        ):
            wanted = ((prefix + name, read) for name, _, read in _taken(listing, selection))
            if given and [name for name, _ in itertools.islice(wanted, given - 1, given)] != [last]:
                raise ResourceError("the archive changed while it was read")
            for name, read in wanted:
                yield Entry(name, _content(name, read, selection))
                last = name
    except Exception as error:  # each decompressor has its own
        fault = _fault(error)
        lost = "nothing" if last is None else f"nothing after {last.removeprefix(prefix)}"
        is_plain = last is None and fault is error
        cause = fault.cause + ("" if is_plain else f"; {lost} could be read")
        yield Entry(archive, type(fault)(cause))


def offsets(tar: str, selection: Selection) -> Iterator[tuple[str, int]]:
    """Yield the name and first byte of each member. A compressed tar raises an error."""
    with streams.opened(tar) as file, closing(_tar(file, 0, "r:")) as listing:
        yield from ((name, offset) for name, offset, _ in _taken(listing, selection))


def _taken(listing: _Listing, selection: Selection) -> _Listing:
    return ((n.removeprefix("./"), at, read) for n, at, read in listing if selection.takes(n))


def _content(name: str, read: Callable[[], bytes], selection: Selection) -> Any:
    try:
        data = read()
    except ResourceError:
        raise  # the archive's file failed, and not this member
    except Exception as error:
        return _fault(error).named(None)
    return data if selection.kept_as(name) else attempt(selection.item, data, name)


def _fault(error: Exception) -> InputError:
    if isinstance(error, MemoryError):
        return ResourceError("there is not enough memory to read it")
    cause = f"the archive is truncated or damaged: {str(error) or type(error).__name__}"
    return error if isinstance(error, InputError) else InputError(cause)


def _zip(file: IO[bytes]) -> _Listing:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            yield entry.filename, entry.header_offset, partial(_zip_member, archive, entry)


def _zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.flag_bits & 1:
        raise InputError("the member is encrypted")
    check_file_size(entry.file_size)
    try:
        with archive.open(entry) as member:
            return read_all(member)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"the member cannot be read: {error}") from None


class _TarHeader(tarfile.TarInfo):
    """A header that is checked, since tarfile trusts sizes and takes damage for the end."""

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

    def _proc_member(self, archive: Any) -> Any:
        """Read what follows the header. tarfile's source offers this method to subclasses."""
        if self.type in _EXTENDED and not 0 <= self.size <= MAX_HEADER_BYTES:
            raise InputError(f"a header has {self.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
        entry = super()._proc_member(archive)  # type: ignore[misc]
        if entry.size < 0 or archive.offset < entry.offset_data:  # it would be read for ever
            raise tarfile.ReadError(f"a negative size at byte {self.offset:,}")
        return entry


def _tar(file: IO[bytes], offset: int, mode: Literal["r:*", "r:"] = "r:*") -> _Listing:
    file.seek(offset)
    # The stream modes of tarfile check no checksum, and read only the first compressed part.
    # Going on past zeros reaches the checksum, and archives that were joined with `cat`.
    try:
        archive = tarfile.open(fileobj=file, mode=mode, tarinfo=_TarHeader, ignore_zeros=True)  # noqa: SIM115
    except tarfile.ReadError:  # its text has a line for each compression that was tried
        raise tarfile.ReadError("it does not begin with a tar header") from None
    with archive:
        while entry := archive.next():
            vars(archive)["members"].clear()  # it would keep every header
            if not entry.isdir():
                yield entry.name, entry.offset, partial(_tar_member, archive, entry)
            if fault := vars(archive).get("fault"):
                raise fault


def _tar_member(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> bytes:
    if not entry.isfile() or (member := archive.extractfile(entry)) is None:
        raise InputError("the member is a link or a device, with no data of its own")
    check_file_size(entry.size)
    runs: Any = entry.sparse  # the offsets and sizes of a sparse member's data
    if runs is not None:
        sizes, room = [size for _, size in runs], archive.offset - entry.offset_data
        if min(sizes, default=0) < 0 or sum(sizes) > room:
            raise InputError("the map of the sparse member is damaged")
        if entry.size > MAX_HOLE_BYTES + _MAX_HOLE_RATIO * room:
            raise InputError(f"the sparse member would grow from {room:,} to {entry.size:,} bytes")
    try:
        return read_all(member)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        vars(archive)["fault"] = error  # a decompressor need not fail in the same way twice
        raise
