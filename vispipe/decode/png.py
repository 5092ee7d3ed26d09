"""Takes from a PNG the metadata that could only make Pillow refuse it."""

import struct
import zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA = (b"iCCP", b"zTXt", b"iTXt", b"tEXt", b"eXIf")
_TURNING_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0")


def without_metadata(png: bytes) -> bytes:
    """What may hold an orientation stays, at the front, where opening the file is enough."""
    start = at = len(SIGNATURE) + 25  # after the header chunk
    turning: dict[bytes, bytes] = {}
    rest = []
    while at + 12 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + length
        if kind == b"IEND" or end > len(png):
            break
        if kind in _METADATA:
            if kind == b"eXIf":
                turning[kind] = png[at : end - 4]
            turning |= {t: png[at : end - 4] for t in _TURNING_TEXTS if png.startswith(t, at + 8)}
            rest.append(png[start:at])
            start = end
        at = end
    # Editors that patch metadata in place often leave the old checksum.
    kept = [chunk + zlib.crc32(chunk[4:]).to_bytes(4) for chunk in turning.values()]
    return b"".join([png[: len(SIGNATURE) + 25], *kept, *rest, png[start:]])
