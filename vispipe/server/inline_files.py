"""Files that stand in JSON as base64 or as data URIs.

A parser would copy them while it holds the GIL, which stops the event loop for half a second on
the largest body. So they are set aside where they lie, and only what is left gets parsed.
"""

import re

import msgspec
import pybase64

from vispipe.server.refusals import Cause, of_image, too_many_images

IMAGES_ONLY = "this server takes only images, as data URIs or base64"
_MIN_SET_ASIDE = 256  # bytes
# As objects, many small values would take tens of times their bytes.
_MAX_QUOTES_AN_IMAGE, _MAX_BYTES_AN_IMAGE = 64, 1024
_SPARE_IMAGES = 64  # their allowance is for the parameters
# Outside a string, none of these can follow a quote.
_IN_A_STRING = re.compile(rb"[\w/+\\]")
_DATA_URI = re.compile(rb"data:[^,]{0,256};base64,", re.IGNORECASE)
_URL = re.compile(rb"[a-z][a-z0-9+.-]{1,31}://", re.IGNORECASE)


class InlineFiles:
    """`json` is a body from `start` on, with a short name in place of each long string."""

    def __init__(self, body: bytes, start: int, max_images: int) -> None:
        self._max_images = max_images
        self._strings: dict[str, memoryview] = {}  # with their quotes
        view = memoryview(body)
        parts: list[bytes | memoryview] = []
        opening = body.find(b'"', start)
        for _ in range(_MAX_QUOTES_AN_IMAGE * (max_images + _SPARE_IMAGES)):
            closing = body.find(b'"', opening + 1)
            if closing < 0:
                break
            is_long = closing - opening > _MIN_SET_ASIDE and body[closing - 1] != ord("\\")
            if is_long and _IN_A_STRING.match(body, opening + 1):
                name = f"<long text {len(self._strings)}>"
                self._strings[name] = view[opening : closing + 1]
                parts += view[start : opening + 1], name.encode()
                start = closing
            opening = closing
        else:
            raise too_many_images(max_images)
        parts.append(view[start:])
        if sum(map(len, parts)) > _MAX_BYTES_AN_IMAGE * (max_images + _SPARE_IMAGES):
            raise too_many_images(max_images)
        self.json = b"".join(parts)

    def files(self, texts: list[str]) -> list[bytes]:
        """Return the file that each of some strings of `json` stands for."""
        if len(texts) > self._max_images:
            raise too_many_images(self._max_images)
        # Each is taken only once, or a client could multiply a file by repeating its name.
        strings = [self._strings.pop(text, msgspec.json.encode(text)) for text in texts]
        return [_file(string, index) for index, string in enumerate(strings)]


def _file(string: bytes | memoryview, index: int) -> bytes:
    try:
        return _from_base64(string[1:-1])
    except ValueError:
        pass
    try:  # some libraries escape slashes, and the command base64 breaks its lines
        text = msgspec.json.decode(string, type=str).encode()
        if not _URL.match(text):
            return _from_base64(text.translate(None, b"\r\n"))
        cause = "it is a URL, which is never fetched"
    except (msgspec.DecodeError, ValueError):
        cause = "it is not base64"
    raise of_image(Cause.BAD_REQUEST, index, f"{cause}; {IMAGES_ONLY}")


def _from_base64(text: bytes | memoryview) -> bytes:
    prefix = _DATA_URI.match(text)
    file: bytes = pybase64.b64decode(text[prefix.end() :] if prefix else text, validate=True)
    return file
