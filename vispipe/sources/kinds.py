"""Tells an input from any other file: by its ending or, where that says nothing, by its start."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from vispipe.base import tensor_files
from vispipe.decode.video import demux

HEAD_BYTES = 4096
HIDDEN = "(hidden)"
# The version of the rules by which a search takes files. A stored job keeps the rules that it was
# begun with, since its manifest is matched with the inputs by their order.
SEARCH_VERSION = 2
_MAX_COUNTED_ENDINGS = 64

_COMMON_IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"),
    *(".heif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"),
    *(".tga", ".qoi"),
)
# Endings that other kinds of file share, such as .pcd, .fit and .rgb, are left to the signatures.
_RARE_IMAGES = (
    *(".avifs", ".heics", ".heifs", ".hif", ".jpc", ".jpf", ".jpx", ".j2c", ".dib", ".ico", ".cur"),
    *(".icns", ".pcx", ".dcx", ".dds", ".blp", ".psd", ".sgi", ".bw", ".ras", ".xbm", ".xpm"),
    *(".fits", ".fli", ".flc", ".ftc", ".ftu", ".im", ".pxr", ".icb", ".vda", ".vst"),
)
_COMMON_VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".ts", ".mts", ".m2ts"),
)
PDFS = (".pdf",)
TIFFS = (".tif", ".tiff")
# For an image config, an animated picture is an image.
VIDEOS = tuple(ending for ending in demux.ENDINGS if ending not in _COMMON_IMAGES + _RARE_IMAGES)
# Files with these endings are not opened to see what they hold.
_NEVER_INPUTS = (
    *(".txt", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".xmp", ".yaml", ".yml", ".toml", ".md"),
    *(".cls", ".caption", ".srt", ".vtt", ".log", ".py", ".npy", ".npz", ".safetensors", ".pt"),
    *(".part", ".crdownload"),  # downloads that are not finished
    *(".thm", ".ovr"),  # small copies of the file beside them
    # Camera raw files begin like a TIFF, whose first picture is a mere thumbnail.
    *(".dng", ".nef", ".nrw", ".cr2", ".arw", ".sr2", ".srf", ".srw", ".pef", ".3fr", ".erf"),
    *(".kdc", ".dcr", ".mef", ".mos", ".iiq", ".fff", ".gpr"),
)
_WITHOUT_PAGES = frozenset(_COMMON_IMAGES + _RARE_IMAGES + _NEVER_INPUTS) - set(TIFFS)
# Pillow's own tests are too weak for a search: it takes any text that begins with "BM" or "P1".
_NETPBM_GAP = rb"(?:\s|#[^\n]*\n)+"
_IMAGE_SIGNATURES = (
    rb"\xff\xd8\xff",
    rb"\x89PNG\r\n\x1a\n",
    rb"GIF8[79]a.*\0",
    rb"RIFF....WEBP",
    rb"II[*+]\0(?!....CR\x02)|MM\0[*+]",  # TIFF, but not Canon's raw
    rb"\0...ftyp(?:avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",  # JPEG 2000
    rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    rb"[\x28\x6c\x7c]\0\0\0..\0\0..(?:\0\0|\xff\xff)\x01\0[\x01\x04\x08\x10\x18\x20]\0",  # DIB
    rb"P[1-6]%b\d+%b\d+%b[^A-Za-z]" % (_NETPBM_GAP, _NETPBM_GAP, _NETPBM_GAP),
    rb"P7 332\n",  # XV's thumbnails
    rb"qoif\0...\0...[\x03\x04]",
    rb"\0\0[\x01\x02]\0[\x01-\x40]\0...\0.{4}(?!\0{4})...\0[\x16-\xff]..\0",  # ICO, CUR
    rb"icns\0",
    rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08].{60}\0[\x01-\x04]",  # PCX
    rb"\xb1\x68\xde\x3a",  # DCX
    rb"DDS \x7c\0\0\0|BLP[12].\0\0\0|FTEX.\0\0\0",
    rb"8BPS\0\x01",
    rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]",  # SGI
    rb"\x59\xa6\x6a\x95",  # Sun
    rb"\x80\xe8\0\0",  # Pixar
    rb"(?:DanM|LinS).{0,28}\0",  # MSP
    rb"\0...\0\0\0\x02.{12}GIMP",
    rb".{4}[\x11\x12]\xaf.{6}[\0\x08]\0[\0\x03]\0",  # FLI
    rb".{2048}PCD_IPI",
    rb"SIMPLE  = +T",  # FITS
    rb"Image type: [^\r\n]+ image\r?\n",  # IM
    rb"/\* XPM \*/",
    rb"\s*#define \S*_width \d+\s+#define \S*_height \d+\s.*_bits\[\]",  # XBM
    # TGA has no signature, but only some types, palettes and depths.
    rb".(?:\0[\x02\x03\x0a\x0b]\0{5}|\x01[\x01\x09]\0\0..[\x10\x18\x20])\0{4}"
    rb"(?!\0\0)..(?!\0\0)..[\x01\x08\x10\x18\x20][\0\x01\x08\x20\x21\x28]",
)
_IMAGE = re.compile(b"|".join(_IMAGE_SIGNATURES), re.DOTALL)


class FileKind(NamedTuple):
    """What a search takes for one kind of input."""

    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool] | None = None  # given a file's first HEAD_BYTES

    def has_ending(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes)

    def may_hide_in(self, name: str) -> bool:
        """Return whether a file without one of the endings is worth a look."""
        return self.recognises is not None and not name.lower().endswith(_NEVER_INPUTS)


class LeftOut(Counter[str]):
    """How many files a search has passed over, by their endings."""

    def add(self, name: str, is_hidden: bool = False) -> None:
        ending = os.path.splitext(name)[1].lower() or "(no ending)"
        if is_hidden:
            ending = HIDDEN
        has_room = ending in self or len(self) < _MAX_COUNTED_ENDINGS
        self[ending if has_room else "(other)"] += 1

    def as_json(self) -> dict[str, object]:
        return {"left_out": self.total(), "left_out_by_ending": dict(self.most_common())}

    def sentence(self) -> str:
        commonest = self.most_common(8)
        counts = [f"{count:,} {ending}" for ending, count in commonest]
        if len(commonest) < len(self):
            counts.append("...")
        return f"Left out {self.total():,} file(s): {', '.join(counts)}"


def looks_like_image(head: bytes) -> bool:
    return _IMAGE.match(head) is not None


def looks_like_pdf(head: bytes) -> bool:
    return head.startswith(b"%PDF-")


def may_have_pages(name: str) -> bool:
    """Return whether a file with this lower-case name may be a document or a video."""
    return name[name.rfind(".") :] not in _WITHOUT_PAGES


def with_pages(images: FileKind, takes_pdfs: bool, takes_videos: bool) -> FileKind:
    """Return what a search takes for an image config if pages and frames are inputs too."""
    suffixes = images.suffixes + (PDFS if takes_pdfs else ()) + (VIDEOS if takes_videos else ())
    return FileKind(suffixes, _Signatures(takes_pdfs, takes_videos))


@dataclass(frozen=True)
class _Signatures:
    """A test of a file's start that, unlike a closure, can be pickled and compared."""

    takes_pdfs: bool
    takes_videos: bool

    def __call__(self, head: bytes) -> bool:
        return (
            looks_like_image(head)
            or (self.takes_pdfs and looks_like_pdf(head))
            or (self.takes_videos and demux.looks_like_video(head))
        )


def has_pages(kind: str, version: int) -> bool:
    """Return whether documents and videos are containers for a config's `[input] kind`."""
    return kind not in ("video", "tensor") and version > 1


def keeps_bands(kind: str) -> bool:
    """Return whether a Pipeline takes the like pages of a TIFF for the bands of one image."""
    return kind == "samples"


def file_kind(kind: str, version: int = SEARCH_VERSION) -> FileKind:
    """Return what a search takes for a config's `Input.file_kind`."""
    if kind == "samples":
        return FileKind((*file_kind("image").suffixes, ".npy", ".pam", ".pfm"), looks_like_image)
    if kind == "tensor":
        return FileKind(tensor_files.SUFFIXES)
    if version == 1:
        return FileKind(_COMMON_VIDEOS if kind == "video" else _COMMON_IMAGES)
    if kind == "video":
        return FileKind(demux.ENDINGS, demux.looks_like_video)
    return FileKind(_COMMON_IMAGES + _RARE_IMAGES + _endings_of_plugins(), looks_like_image)


def _endings_of_plugins() -> tuple[str, ...]:
    """Return the endings of the formats that the program has added to Pillow."""
    added = {
        name
        for name, (factory, _) in Image.OPEN.copy().items()
        if not getattr(factory, "__module__", "").startswith("PIL.")
    }
    return tuple(ending for ending, name in Image.EXTENSION.copy().items() if name in added)
