"""Reads PGM, PPM, PAM and PFM with the values that they store, whatever maximum they state."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from vispipe.base.dtypes import U8, Array, DType
from vispipe.base.errors import InputError
from vispipe.decode.samples.stored import File, StoredSamples, bytes_of, span_of

matches = re.compile(rb"P[2356fF][\s#]|P7\r?\n").match
_MAX_HEADER_BYTES = 1 << 16
_COMMENT = rb"#[^\r\n]*+"
_FIELD = rb"(?:\s|%b)++([-+.\w]{1,32})" % _COMMENT
# One white character ends the header. A comment may come before it.
_HEADER = re.compile(rb"P.%b%b%b(?:%b)?\s" % (_FIELD, _FIELD, _FIELD, _COMMENT))
_PAM_FIELD = re.compile(rb"^[ \t]*(WIDTH|HEIGHT|DEPTH|MAXVAL)[ \t]+(\d{1,10})\s*?$", re.MULTILINE)
_PAM_END = re.compile(rb"\nENDHDR[ \t\r]*\n")


def open_samples(file: File) -> StoredSamples:
    head = bytes(span_of(file, 0, _MAX_HEADER_BYTES))
    kind = head[1:2]
    try:
        start, (width, height, bands), last = _pam(head) if kind == b"7" else _pnm(head)
        dtype = _float_type(float(last)) if kind in b"fF" else _integer_type(int(last))
    except (ValueError, KeyError):
        raise InputError("cannot read the Netpbm header: it is cut or damaged") from None
    shape = height, width, bands
    read = partial(_from_text if kind in b"23" else _from_binary, file, start, shape, dtype)
    return StoredSamples("Netpbm", *shape, dtype, read)


def _pnm(head: bytes) -> tuple[int, list[int], bytes]:
    """Return where the samples start; the width, height and bands; and the maximum or the scale."""
    if not (fields := _HEADER.match(head)):
        raise ValueError
    bands = 3 if head[1:2] in b"36F" else 1
    return fields.end(), [int(fields[1]), int(fields[2]), bands], fields[3]


def _pam(head: bytes) -> tuple[int, list[int], bytes]:
    """Work as `_pnm` does."""
    if not (end := _PAM_END.search(head)):
        raise ValueError
    fields = dict(_PAM_FIELD.findall(head[: end.start()]))
    return (
        end.end(),
        [int(fields[key]) for key in (b"WIDTH", b"HEIGHT", b"DEPTH")],
        fields[b"MAXVAL"],
    )


def _integer_type(maximum: int) -> DType:
    if not 0 < maximum < 1 << 16:
        raise ValueError
    return U8 if maximum < 1 << 8 else np.dtype(">u2")


def _float_type(scale: float) -> DType:
    if not abs(scale) > 0:
        raise ValueError
    return np.dtype("<f4" if scale < 0 else ">f4")


def _from_binary(
    file: File, start: int, shape: tuple[int, int, int], dtype: DType, wanted: Sequence[int]
) -> Array:
    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    data = span_of(file, start - 1, start + size + 2)
    # A header that was written as text on Windows ends in two characters.
    skipped = 2 if data[:2] == b"\r\n" and len(data) == size + 2 else 1
    if len(data) < skipped + size:
        raise InputError("the Netpbm data is truncated")
    samples = np.ndarray(shape, dtype, data, skipped)
    return samples[::-1] if dtype.kind == "f" else samples  # PFM begins with the bottom row


def _from_text(
    file: File, start: int, shape: tuple[int, int, int], dtype: DType, wanted: Sequence[int]
) -> Array:
    count = shape[0] * shape[1] * shape[2]
    text = re.sub(_COMMENT, b"", bytes_of(file)[start:]).partition(b"P")[0]  # another may follow
    if re.search(rb"[^\d\s]|\d{10}", text):
        raise InputError("cannot decode the Netpbm data: its samples are not all whole numbers")
    samples = np.fromstring(text.strip(), np.int32, sep=" ")[:count]
    if len(samples) < count:
        raise InputError("the Netpbm data is truncated")
    if samples.max() > np.iinfo(dtype).max:
        raise InputError("cannot decode the Netpbm data: a sample is far above its stated maximum")
    return np.asarray(samples.astype(dtype).reshape(shape))
