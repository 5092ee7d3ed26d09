"""Streams the members of tar and zip files. Whatever cannot be read comes out as an error."""

import itertools
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import IO, Any, Literal, NamedTuple, Self

from vispipe.base.errors import InputError, ResourceError, attempt
from vispipe.base.files import as_input_errors, check_file_size, open_regular, read_all
from vispipe.base.redaction import redacted
from vispipe.sources import streams
from vispipe.sources.kinds import HEAD_BYTES, LeftOut
from vispipe.sources.remote import urls
from vispipe.sources.selection import Entry, Selection

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
MAX_HEADER_BYTES = 1 << 20
MAX_HOLE_BYTES = 64 << 20
_MAX_HOLE_RATIO = 1000  # about what gzip can reach
_EXTENDED = (b"L", b"K", b"x", b"X", b"g")  # the types of GNU's long names and of pax headers


class _Member(NamedTuple):
    """A file in an archive. Its functions work only until the next one is listed."""

    name: str
    offset: int  # of a tar's header, or its number in a zip's directory
    read: Callable[[], bytes]
    head: Callable[[], bytes]  # gives its first bytes, and leaves them to be read


_Listing = Generator[_Member, None, None]


def _is_zip(archive: str) -> bool:
    return urls.plain_name(archive).endswith(".zip")


def members(
    archive: str,
    selection: Selection,
    offset: int = 0,
    given: int = 0,
    last: str | None = None,
    reads_inputs: bool = True,
) -> Generator[Entry, None, None]:
    """Yield each member as `ARCHIVE/NAME`, and then any fault of the whole under its own name.

    A second reading passes over the members that were `given` already, up to the name `last`.
    Unless it `reads_inputs`, only the members that are kept have an item.
    """
    is_zip = _is_zip(archive)
    prefix = f"{redacted(archive)}/"
    stamp = None
    passed = LeftOut()
    try:
        with (
            streams.opened(archive, selection.client, is_zip) as file,
            closing(_zip(file, offset) if is_zip else _tar(file, offset)) as listing,
        ):
            stamp = streams.stamp_of(file)
            taken = _taken(listing, selection, passed)
            if given:
                last_given = next(itertools.islice(taken, given - 1, None), None)
                if last_given is None or prefix + last_given.name != last:
                    raise ResourceError("the archive changed while it was read")
                passed.clear()
            for member in taken:
                name = prefix + member.name
                is_wanted = reads_inputs or selection.kept_as(name)
                content = _content(name, member.read, selection) if is_wanted else None
                _hand_over(passed, selection)
                yield Entry(name, content, stamp=stamp)
                last = name
            _hand_over(passed, selection)
    except Exception as error:  # each decompressor has its own
        fault = fault_of(error)
        cause = fault.cause
        if last is not None:
            cause += f"; nothing after {last.removeprefix(prefix)} could be read"
        elif fault is not error:
            cause += "; nothing could be read"
        yield Entry(redacted(archive), type(fault)(cause), stamp=stamp)


def offsets(archive: str, selection: Selection) -> Iterator[tuple[str, int]]:
    """Yield each member's name and offset up to any damage, if they can be found cheaply.

    They cannot in a compressed tar, in a remote one, or in a zip on a web server.
    """
    passed = LeftOut()
    try:
        with as_input_errors(), ExitStack() as stack:
            if _is_zip(archive) and not urls.is_web(archive):
                opened = streams.opened(archive, selection.client, reads_ahead=False)
                listing = _zip(stack.enter_context(opened), 0)
            elif archive.lower().endswith(".tar") and not urls.is_url(archive):
                file: Any = stack.enter_context(open_regular(archive))
                listing = _tar(file.raw, 0, "r:")  # a buffer would read the members too
            else:
                return
            for member in _taken(stack.enter_context(closing(listing)), selection, passed):
                yield member.name, member.offset
    except ResourceError:
        raise
    except Exception:  # whoever reads to the end meets the fault, and reports it
        return
    _hand_over(passed, selection)


def _hand_over(passed: LeftOut, selection: Selection) -> None:
    """Count the members that were passed over, once no second reading can meet them again."""
    if passed and selection.left_out is not None:
        selection.left_out.update(passed)
    passed.clear()


def _taken(listing: _Listing, selection: Selection, passed: LeftOut) -> _Listing:
    """Yield the members that are inputs or are kept, and count the others."""
    for member in listing:
        name = member.name
        parts = [part for part in name.split("/") if part not in (".", "..")]
        if any(part.startswith(".") or part == "__MACOSX" for part in parts):
            passed.add(name, is_hidden=True)
        elif (
            selection.kind.has_ending(name) or selection.kept_as(name) or _hides(member, selection)
        ):
            yield member._replace(name=name.removeprefix("./"))
        else:
            passed.add(name)


def _hides(member: _Member, selection: Selection) -> bool:
    """Return whether a member holds an input, although its name does not say so."""
    recognises = selection.kind.recognises
    if not (recognises and selection.kind.may_hide_in(member.name)):
        return False
    try:
        return recognises(member.head())
    except (ResourceError, MemoryError):
        raise
    except Exception:  # it is a link or is encrypted, or else the archive reports its own fault
        return False


def _content(name: str, read: Callable[[], bytes], selection: Selection) -> Any:
    try:
        data = read()
    except ResourceError:
        raise  # the archive's file failed, and not this member
    except Exception as error:
        return fault_of(error).named(None)
    return data if selection.kept_as(name) else attempt(selection.item, data, name)


def fault_of(error: Exception) -> InputError:
    """Return what a failure to read an archive means."""
    if isinstance(error, MemoryError):
        return ResourceError("there is not enough memory to read it")
    if isinstance(error, InputError):
        return error
    return InputError(f"the archive is truncated or damaged: {str(error) or repr(error)}")


def _zip(file: IO[bytes], offset: int) -> _Listing:
    with zipfile.ZipFile(file) as archive:
        for number, entry in enumerate(archive.infolist()[offset:], offset):
            if not entry.filename.endswith("/"):
                read = partial(zip_member, archive, entry)
                head = partial(_zip_head, archive, entry)
                yield _Member(entry.filename, number, read, head)


def _zip_head(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with archive.open(entry) as member:
        return member.read(HEAD_BYTES)


def zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.flag_bits & 1:
        raise InputError("the member is encrypted")
    check_file_size(entry.file_size)
    try:
        with archive.open(entry) as member:
            return read_all(member)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"the member cannot be read: {str(error) or repr(error)}") from None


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
                member = _TarMember(archive, entry)
                yield _Member(entry.name, entry.offset, member.read, member.head)
            if fault := vars(archive).get("fault"):
                raise fault


class _TarMember:
    """Reads a member without ever going back, which a compressed stream or a download cannot."""

    def __init__(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        self.archive = archive
        self.entry = entry
        self.file: Any = None

    def head(self) -> bytes:
        return self._with_file(lambda file: file.peek(HEAD_BYTES)[:HEAD_BYTES])

    def read(self) -> bytes:
        entry = self.entry
        check_file_size(entry.size)
        extents: Any = entry.sparse  # the offsets and sizes of a sparse member's data
        if extents is not None:
            sizes = [size for _, size in extents]
            stored_bytes = self.archive.offset - entry.offset_data
            if min(sizes, default=0) < 0 or sum(sizes) > stored_bytes:
                raise InputError("the map of the sparse member is damaged")
            if entry.size > MAX_HOLE_BYTES + _MAX_HOLE_RATIO * stored_bytes:
                raise InputError(
                    f"the sparse member would grow from {stored_bytes:,} to {entry.size:,} bytes"
                )
        return self._with_file(read_all)

    def _with_file(self, read: Callable[[Any], bytes]) -> bytes:
        if self.file is None and self.entry.isfile():
            self.file = self.archive.extractfile(self.entry)
        if self.file is None:
            raise InputError("the member is a link or a device, with no data of its own")
        try:
            return read(self.file)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            # A decompressor need not fail in the same way twice.
            vars(self.archive)["fault"] = error
            raise
