"""How documents and videos become inputs, and what a job records of that."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from vispipe.sources.documents.pdf_ahead import PagesAhead
from vispipe.sources.frames import FrameChoice

INSTALL = "reading PDF needs pypdfium2; install the extra [pdf]"


class Renderer(NamedTuple):
    """The versions of what renders PDFs."""

    pypdfium2: str
    pdfium: str

    def __str__(self) -> str:
        return f"pypdfium2 {self.pypdfium2} with PDFium {self.pdfium}"


class Paging(NamedTuple):
    """The settings with which an image config takes pages and frames."""

    dpi: float
    frames: FrameChoice | None  # with none, videos are not read
    renderer: Renderer | None  # if there are PDFs, and it is installed
    ahead: PagesAhead
    keeps_bands: bool  # a TIFF whose pages may be bands stays one input

    def record(self) -> dict[str, Any]:
        """Return what a job stores: all that decides its rows and their pixels."""
        settings = {"step": self.frames.step, "fps": self.frames.fps} if self.frames else {}
        record: dict[str, Any] = {key: value for key, value in settings.items() if value}
        return record | ({"dpi": self.dpi, **self.renderer._asdict()} if self.renderer else {})

    def conflict(self, stored: Mapping[str, Any]) -> str | None:
        """Return why a job with this record cannot go on with these settings, if it cannot."""
        record = self.record()
        if any(stored.get(key) != record.get(key) for key in ("step", "fps")):
            had = [f"--{key} {stored[key]}" for key in ("step", "fps") if key in stored]
            return f"it had {' '.join(had) or 'no --step or --fps'}"
        if "dpi" not in stored:
            return None
        if stored["dpi"] != self.dpi:
            return f"it had --dpi {stored['dpi']}"
        earlier = Renderer(*(str(stored.get(part)) for part in Renderer._fields))
        if earlier != (self.renderer or renderer()):
            return f"it needs {earlier}, since another version may draw other pixels"
        return None


def is_installed() -> bool:
    """Return whether there is a renderer, without the time that its import takes."""
    return find_spec("pypdfium2") is not None


def renderer() -> Renderer | None:
    """Return the renderer that is installed, if any."""
    try:
        from pypdfium2 import version
    except ImportError:
        return None
    return Renderer(str(version.PYPDFIUM_INFO), str(version.PDFIUM_INFO))
