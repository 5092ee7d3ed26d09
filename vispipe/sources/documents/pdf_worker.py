"""The program that renders PDF pages. It runs by its path, and imports nothing of vispipe.

Each request is a line of JSON on stdin, and each reply one on stderr. Stdout is a file that the
parent shares, into which a page is drawn. So all three are handed over on any system.
"""

import ctypes
import json
import math
import mmap
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_CAUSES = {
    4: "the PDF is encrypted, and needs a password",
    5: "the PDF is encrypted in a way that PDFium does not support",
}


class _Renderer:
    """Keeps one document open, and one canvas mapped."""

    def __init__(self, pdfium: Any, canvas_file: int) -> None:
        self.pdfium = pdfium
        self.canvas_file = canvas_file
        self.canvas: mmap.mmap | None = None
        self.document: Any = None
        self.identity: object = None

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            status = os.stat(request["path"])
            if [status.st_size, status.st_mtime_ns] != request["stamp"]:
                return {"error": "the file has changed since it was opened"}
            if error := self.open(request["path"], request["reading"]):
                return {"error": error}
            counted = {"pages": len(self.document)}
            if request["page"] is None:
                return counted
            return counted | self.render(request["page"], request["scale"], request["room"])
        except OSError as error:
            return {"error": error.strerror or repr(error), "errno": error.errno}
        except self.pdfium.PdfiumError:
            return {"error": "the page is damaged, and cannot be loaded"}

    def open(self, path: str, identity: object) -> str | None:
        """Make a document the open one, or return why it cannot be."""
        if identity == self.identity:
            return None
        if self.document is not None:
            self.document.close()
        self.document = self.identity = None
        raw = self.pdfium.raw
        # pypdfium2 would report an earlier file's error for a document with no pages.
        handle = raw.FPDF_LoadDocument(os.fsencode(path) + b"\0", None)
        if not handle:
            code = raw.FPDF_GetLastError()
            open(path, "rb").close()  # PDFium does not tell why a file cannot be opened
            return _CAUSES.get(code, "the file is truncated or damaged, or is no PDF")
        self.document = self.pdfium.PdfDocument(handle)
        self.identity = identity
        return None

    def render(self, number: int, scale: float, room: int) -> dict[str, Any]:
        """Draw a page as BGR, unless it has more than `room` pixels. Return its size."""
        # This size is known before the page's content is parsed.
        width, height = (math.ceil(side * scale) for side in self.document.get_page_size(number))
        if width * height > room:
            return {"size": [height, width]}
        page = self.document[number]
        try:
            width, height = (math.ceil(side * scale) for side in page.get_size())
            if not 0 < width * height <= room:
                return {"size": [height, width]}
            if self.canvas is None or len(self.canvas) != 3 * room:  # the parent expects this size
                self.canvas = None
                os.ftruncate(self.canvas_file, 3 * room)
                self.canvas = mmap.mmap(self.canvas_file, 3 * room)
            page.render(scale=scale, bitmap_maker=self.bitmap).close()
        finally:
            page.close()
        return {"size": [height, width], "is_drawn": True}

    def bitmap(self, width: int, height: int, **options: Any) -> Any:
        length = 3 * width * height
        assert self.canvas is not None
        buffer = (ctypes.c_ubyte * length).from_buffer(self.canvas)
        bitmap = self.pdfium.PdfBitmap.new_native(width, height, buffer=buffer, **options)
        # PDFium makes the paper white a pixel at a time, which is a fifth of a page of text's time.
        ctypes.memset(buffer, 255, length)
        bitmap.fill_rect = lambda *_: None
        return bitmap


def _limit(max_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, max_bytes):
            with suppress(ValueError, OSError):  # it is lower already, or the system has none
                resource.setrlimit(kind, (most, most))


def _end_with(parent: int) -> None:
    """Exit once the parent has. The end of stdin is not seen within a page, or after a fork."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    settings = json.loads(sys.stdin.buffer.readline())
    sys.path[:] = settings["path"]
    canvas_file = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    # pypdfium2 may import NumPy, whose threads would use up the address space on a large machine.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import pypdfium2

    _limit(settings["max_bytes"])
    replies = os.dup(2)
    os.dup2(nowhere, 2)
    os.write(replies, b"\nready\n")
    renderer = _Renderer(pypdfium2, canvas_file)
    for line in sys.stdin.buffer:
        os.write(replies, json.dumps(renderer.reply(json.loads(line))).encode() + b"\n")
    os._exit(0)


if __name__ == "__main__":
    main()
