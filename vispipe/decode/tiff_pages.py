"""Finds the pages of a TIFF, and copies one into a TIFF of its own. It decodes nothing.

A TIFF is a chain of directories. Each has entries, which hold a tag's values or point to them.
"""

import bisect
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from vispipe.base.errors import InputError, ResourceError
from vispipe.base.files import check_file_size, open_descriptor

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_DIRECTORIES = 1 << 20
_MAX_ENTRIES = 4096  # libtiff takes more for a sign of damage too
_MAX_PIECES = 1 << 22  # strips or tiles in a page
_MAX_GAP = 64  # bytes between two pieces that are still read together

_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS = 254, 255, 256, 257, 258
_PHOTOMETRIC, _DESCRIPTION, _BANDS, _PAGE_NUMBER, _SOFTWARE = 262, 270, 277, 297, 305
_SAMPLE_FORMAT, _HAMAMATSU = 339, 65420
_REDUCED_OR_MASK = 0b101  # bits of the new subfile type
_REDUCED = 2  # an old subfile type
_MASK = 4  # a photometric type
# Slide scanners do not mark their pyramids, labels and overviews as reduced copies.
_SLIDE = re.compile(
    rb"^Aperio |PerkinElmer-QPI|^Philips DP|leica-microsystems\.com/scn|^Label[ _]Image|^level=0 "
)
# The tags of offsets, each with the tag of the lengths: strips, tiles and an old JPEG's header.
_LENGTHS = {273: 279, 324: 325, 513: 514}
_TABLE_BYTES = {519: 64, 520: 272, 521: 272}  # the most that an old JPEG's tables have
# The tags that may bear on the pixels. The description speaks of the whole file, and free space
# and SubIFDs lie elsewhere in it.
_COPIED = {*range(256, 348), *range(512, 533), 700, *range(32995, 32999), 34675, 42113, 50674}
_COPIED -= {_DESCRIPTION, 288, 289, 330}
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4), 1)) | {16: 8, 17: 8, 18: 8}
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "H", 9: "I", 13: "I", 16: "Q", 17: "Q", 18: "Q"}


class _Layout(NamedTuple):
    """How the numbers of a TIFF or a BigTIFF are stored."""

    order: str
    number: struct.Struct  # of a directory's entries
    entry: struct.Struct
    offset: struct.Struct
    offset_type: int

    @classmethod
    def of(cls, signature: bytes) -> "_Layout":
        order = "<" if signature.startswith(b"II") else ">"
        is_big = b"+" in signature
        formats = ("Q", "HHQ8s", "Q") if is_big else ("H", "HHI4s", "I")
        number, entry, offset = (struct.Struct(order + format) for format in formats)
        return cls(order, number, entry, offset, 16 if is_big else 4)


_LAYOUTS = {signature: _Layout.of(signature) for signature in SIGNATURES}


class _Field(NamedTuple):
    type: int
    number: int  # of its values
    held: bytes  # the values if they fit in an offset's place, and else their offset


_Fields = dict[int, _Field]


def has_one_directory(path: str) -> bool:
    """Return whether a file plainly is such a TIFF. Most are, so this is made to be quick."""
    with suppress(OSError, KeyError, OverflowError, struct.error):
        descriptor = open_descriptor(path, os.O_RDONLY)
        try:
            os.lseek(descriptor, 0, os.SEEK_SET)  # this fails for a pipe, before any byte is taken
            header = os.read(descriptor, 16)
            layout = _LAYOUTS[header[:4]]
            width = layout.offset.size
            os.lseek(descriptor, layout.offset.unpack_from(header, width)[0], os.SEEK_SET)
            (number,) = layout.number.unpack(os.read(descriptor, layout.number.size))
            os.lseek(descriptor, number * layout.entry.size, os.SEEK_CUR)
            return os.read(descriptor, width) == bytes(width)
        finally:
            os.close(descriptor)
    return False


class Tiff:
    """The pages of a file that begins with one of the `SIGNATURES`.

    `read` takes an offset and a length within the file's `size`.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._header = read(0, min(size, 16))
        self._layout = _LAYOUTS[self._header[:4]]
        self.damage: InputError | None = None  # what follows the last page, if any was lost
        chain, cause = self._chain()
        self.pages = self._pages_among(chain) if len(chain) > 1 else chain  # as their offsets
        self.begins_with_page = self.pages[:1] == chain[:1]
        if cause:
            self.damage = InputError(f"{cause}: {self._lost()}")

    def has_several_images(self, keeps_bands: bool) -> bool:
        """Return whether it has more than one page, or has lost what followed its first.

        For a config that `keeps_bands`, pages that may be bands are one image.
        """
        has_several_pages = len(self.pages) > (0 if self.damage else 1)
        return has_several_pages and not (keeps_bands and self._may_be_bands())

    def only_page(self, keeps_bands: bool) -> bytes | None:
        """Return its one page if a thumbnail comes before that, or raise InputError for several."""
        if self.has_several_images(keeps_bands):
            raise self.damage or InputError(
                f"the TIFF has {len(self.pages):,} pages; to have them read, give it as a file of "
                "its own on this machine, with a name that ends in .tif"
            )
        return None if self.begins_with_page else self.page(0)

    def _may_be_bands(self) -> bool:
        """Return whether it is whole, and its pages are alike and have one band each."""
        tags = _BANDS, _WIDTH, _HEIGHT, _BITS, _SAMPLE_FORMAT
        forms = {
            tuple(self._one(fields, tag) or 1 for tag in tags)
            for fields in map(self._fields, self.pages)
        }
        is_whole = self.begins_with_page and not self.damage
        return is_whole and len(forms) == 1 and forms.pop()[0] == 1

    def _chain(self) -> tuple[list[int], str | None]:
        """Return the offsets of the directories, and why there are no more if it is a fault."""
        layout = self._layout
        width = layout.offset.size
        chain: dict[int, None] = {}
        spare_bytes = self._size  # directories that overlap would take quadratic time
        try:
            (offset,) = layout.offset.unpack(self._exactly(width, width))
            while offset and offset not in chain:
                if len(chain) == MAX_DIRECTORIES:
                    raise InputError(f"a TIFF may have {MAX_DIRECTORIES:,} directories")
                length = self._entries_length(offset)
                spare_bytes -= layout.number.size + length
                end = offset + layout.number.size + length
                (following,) = layout.offset.unpack(self._exactly(end, width))
                if spare_bytes < 0:
                    raise InputError("the TIFF is damaged")
                chain[offset] = None
                offset = following
        except ResourceError:
            raise
        except InputError as error:
            return list(chain), error.cause
        return list(chain), None

    def _lost(self) -> str:
        first = len(self.pages)
        stated = self._small(self._fields(self.pages[0]), _PAGE_NUMBER)[1:] if first else ()
        if stated and stated[0] > first + 1:
            return f"the pages from {first} to {stated[0] - 1} are lost"
        return f"any pages from {first} on are lost"

    def _pages_among(self, chain: list[int]) -> list[int]:
        areas = {}
        for offset in chain:
            fields = self._fields(offset)
            if not (
                self._one(fields, _NEW_SUBFILE_TYPE) & _REDUCED_OR_MASK
                or self._one(fields, _SUBFILE_TYPE) == _REDUCED
                or self._one(fields, _PHOTOMETRIC) == _MASK
            ):
                areas[offset] = self._one(fields, _WIDTH) * self._one(fields, _HEIGHT)
        if areas and self._is_slide(self._fields(chain[0])):
            largest = max(areas.values())
            return [offset for offset, area in areas.items() if area == largest]
        return list(areas) or chain  # there is nothing of which they could all be copies

    def _is_slide(self, fields: _Fields) -> bool:
        for tag in fields.keys() & (_DESCRIPTION, _SOFTWARE):
            with suppress(_CutError):
                if _SLIDE.search(self._values(fields[tag], 1024)):
                    return True
        return _HAMAMATSU in fields

    def page(self, number: int) -> bytes:
        """Return a TIFF that holds only this page, or raise InputError."""
        layout = self._layout
        fields = self._fields(self.pages[number])
        fields = {tag: field for tag, field in sorted(fields.items()) if tag in _COPIED}
        if not fields.keys() >= {_WIDTH, _HEIGHT}:
            raise InputError("the page's directory is damaged")
        if sum(map(_length, fields.values())) > self._size + len(fields) * layout.entry.size:
            raise InputError("the page's tags hold more than the file does")
        pieces = {
            tag: self._pieces(fields, tag) for tag in fields if tag in _LENGTHS | _TABLE_BYTES
        }
        runs = _joined([piece for group in pieces.values() for piece in group if piece[0]])
        values = {tag: self._values(field) for tag, field in fields.items() if tag not in pieces}
        for tag, group in pieces.items():
            fields[tag] = _Field(layout.offset_type, len(group), b"")
            values[tag] = bytes(_length(fields[tag]))
        # The pixels come last, so a piece that the file's end cuts short stays so.
        position = len(self._directory(fields, values))
        starts = [start for start, _ in runs]
        shifts = []
        for start, stop in runs:
            shifts.append(position - start)
            position += stop - start
        check_file_size(position)
        for tag, group in pieces.items():
            moved = (at and at + shifts[bisect.bisect(starts, at) - 1] for at, _ in group)
            values[tag] = b"".join(map(layout.offset.pack, moved))
        data = (self._exactly(start, stop - start) for start, stop in runs)
        return b"".join([self._directory(fields, values), *data])

    def _pieces(self, fields: _Fields, tag: int) -> list[tuple[int, int]]:
        """Return where each piece starts and stops to which a tag of offsets points."""
        offsets = self._integers(fields[tag])
        lengths = self._integers(fields[_LENGTHS[tag]]) if _LENGTHS.get(tag) in fields else ()
        if len(lengths) < len(offsets) or not any(lengths):  # decoders then estimate them
            most = _TABLE_BYTES.get(tag) or self._most_bytes(fields)
            lengths = (most,) * len(offsets)
        if any(offset > self._size for offset in offsets):
            raise _CutError
        pairs = zip(offsets, lengths, strict=False)
        return [(offset, min(offset + length, self._size)) for offset, length in pairs]

    def _most_bytes(self, fields: _Fields) -> int:
        """Return more than a page's pixels take, however badly they compress."""
        bits = max(self._integers(fields[_BITS]), default=1) if _BITS in fields else 1
        row_bytes = self._one(fields, _WIDTH) * (self._one(fields, _BANDS) or 1) * bits // 8 + 1
        return 2 * row_bytes * self._one(fields, _HEIGHT) + 4096

    def _directory(self, fields: _Fields, values: dict[int, bytes]) -> bytes:
        """Return a header, one directory, and the values that do not fit in its entries."""
        layout = self._layout
        width = layout.offset.size
        front = [self._header[:width], layout.offset.pack(2 * width)]
        front.append(layout.number.pack(len(fields)))
        position = 3 * width + layout.number.size + len(fields) * layout.entry.size
        behind = []
        for tag, field in fields.items():
            held = values[tag]
            if len(held) > width:
                behind.append(held + bytes(len(held) % 2))
                check_file_size(position + 1)
                held = layout.offset.pack(position)
                position += len(behind[-1])
            front.append(layout.entry.pack(tag, field.type, field.number, held))
        return b"".join([*front, layout.offset.pack(0), *behind])

    def _entries_length(self, offset: int) -> int:
        layout = self._layout
        (number,) = layout.number.unpack(self._exactly(offset, layout.number.size))
        if not 0 < number <= _MAX_ENTRIES:
            raise InputError("the TIFF is damaged")
        return int(number * layout.entry.size)

    def _fields(self, offset: int) -> _Fields:
        layout = self._layout
        data = self._exactly(offset + layout.number.size, self._entries_length(offset))
        return {
            tag: _Field(type, number, held)
            for tag, type, number, held in layout.entry.iter_unpack(data)
            if type in _TYPE_BYTES
        }

    def _values(self, field: _Field, most: int | None = None) -> bytes:
        length = _length(field)
        if length <= len(field.held):
            return field.held[:length]
        (offset,) = self._layout.offset.unpack(field.held)
        return self._exactly(offset, min(length, most or length))

    def _integers(self, field: _Field) -> tuple[int, ...]:
        if field.type not in _INTEGERS:
            raise InputError("the page's directory is damaged")
        if field.number > _MAX_PIECES:
            raise InputError(f"a page may have {_MAX_PIECES:,} strips or tiles")
        format = f"{self._layout.order}{field.number}{_INTEGERS[field.type]}"
        return struct.unpack(format, self._values(field))

    def _small(self, fields: _Fields, tag: int) -> tuple[int, ...]:
        """Return the integers that a tag's entry holds itself, if any."""
        field = fields.get(tag)
        if field is None or field.type not in _INTEGERS or _length(field) > len(field.held):
            return ()
        return self._integers(field)

    def _one(self, fields: _Fields, tag: int) -> int:
        return next(iter(self._small(fields, tag)), 0)

    def _exactly(self, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            raise _CutError
        check_file_size(length)
        data = self._read(offset, length)
        if len(data) < length:
            raise _CutError
        return data


class _CutError(InputError):
    def __init__(
        self, cause: str = "the TIFF is truncated or damaged", source: str | None = None
    ) -> None:
        super().__init__(cause, source)


def _length(field: _Field) -> int:
    return field.number * _TYPE_BYTES[field.type]


def _joined(pieces: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the runs of bytes that cover some pieces, so that no byte is copied twice."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted(pieces):
        if runs and start <= runs[-1][1] + _MAX_GAP:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs
