"""Writes PDFs by hand and TIFFs with Pillow, and renders the PDFs with pypdfium2 as an oracle."""

import hashlib
import struct

import numpy as np
import pytest
from PIL import Image

from support import encode, noise

# The constant with which the PDF standard pads a password.
_PAD = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
_RESOURCES = (
    "<</Font <</F <</Type/Font/Subtype/Type1/BaseFont/Helvetica>> >> "
    "/ExtGState <</G <</ca 0.5/BM/Multiply>> >> >>"
)


def drawing(number):
    """A page's content: text, and two colours that blend."""
    return (
        f"1 0.5 0 rg 3 4 30 {10 + number % 9} re f /G gs 0 0.3 1 rg 9 9 20 20 re f "
        f"BT /F 14 Tf 5 22 Td (p{number}) Tj ET"
    )


def pdf(pages, password=None, catalog=""):
    """A PDF. `pages` is a number, or has each page's (width, height, content, further keys).

    A page that is None is missing from the file. Given a user's `password`, which may be empty,
    the file is encrypted with 40-bit RC4.
    """
    if isinstance(pages, int):
        pages = [(40.3 + n % 3, 50, drawing(n), "") for n in range(pages)]
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>".encode()]
    objects.append(f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode())
    key, trailer = (None, "") if password is None else _encryption(password)
    for page in pages:
        if page is None:
            objects += [b"null", b"null"]
            continue
        width, height, content, more = page
        number, data = len(objects) + 2, content.encode()
        if key:
            data = _rc4(_md5(key + struct.pack("<I", number)[:3] + b"\0\0")[:10], data)
        keys = f"/MediaBox[0 0 {width} {height}]/Resources{_RESOURCES}/Contents {number} 0 R{more}"
        objects.append(f"<</Type/Page/Parent 2 0 R{keys}>>".encode())
        objects.append(b"<</Length %d>>stream\n%b\nendstream" % (len(data), data))
    file, table = bytearray(b"%PDF-1.4\n"), [b"0000000000 65535 f \n"]
    for number, body in enumerate(objects, 1):
        table.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = f"trailer<</Size {len(table)}/Root 1 0 R{trailer}>>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + b"xref\n0 %d\n" % len(table) + b"".join(table) + end.encode()


def _encryption(password):
    owner = _rc4(_md5((b"owner" + _PAD)[:32])[:5], (password + _PAD)[:32])
    key = _md5((password + _PAD)[:32] + owner + struct.pack("<i", -64) + b"id")[:5]
    hashes = f"/O<{owner.hex()}>/U<{_rc4(key, _PAD).hex()}>"
    return key, f"/ID[(id)(id)]/Encrypt<</Filter/Standard/V 1/R 2/P -64{hashes}>>"


def _md5(data):
    return hashlib.md5(data, usedforsecurity=False).digest()


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for count, byte in enumerate(data, 1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def rendered(data, dpi=144):
    """Each page's pixels, as pypdfium2 gives them."""
    document = pytest.importorskip("pypdfium2").PdfDocument(data)
    return [np.asarray(page.render(scale=dpi / 72).to_pil()) for page in document]


def scans(count, seed=0):
    """Pixels for so many pages, each of a size of its own."""
    rng = np.random.default_rng(seed)
    return [noise(rng, 9 + n % 5, 14 - n % 3) for n in range(count)]


def tiff(pages, **options):
    first, *others = (Image.fromarray(x) if isinstance(x, np.ndarray) else x for x in pages)
    return encode(first, "TIFF", save_all=True, append_images=others, **options)
