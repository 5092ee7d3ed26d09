"""Builds files in the sizes and formats of real traffic, and keeps them on disk between runs."""

import hashlib
import math
import pickle
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import PIL
from PIL import Image

from benchmarks.inputs import screenshots, workloads
from benchmarks.inputs.workloads import cut, saved
from vispipe.base.threads import cores

_KEPT = Path(__file__).parents[2] / "build" / "benchmarks"
_PHOTO, _FHD, _12MP = (500, 375), (1920, 1080), (4032, 3024)
_TILES = 200  # more than the largest mosaic needs, so that PNG finds no repeats
Options = dict[str, Any]  # of saving
_BASELINE: Options = {"quality": 85}
_PROGRESSIVE: Options = {"quality": 85, "progressive": True}
_PNG: Options = {"format": "PNG"}
_WEBP: Options = {"format": "WEBP", "quality": 80}
_SHARES = [_BASELINE] * 10 + [_PROGRESSIVE] * 3 + [_PNG] * 5 + [_WEBP] * 2
_INTERLEAVED = [_SHARES[7 * n % 20] for n in range(20)]


class Setup(NamedTuple):
    """What the command line says of the workloads."""

    folder: Path  # of photographs
    scale: float = 1  # of the numbers of files and of the batches
    edition: int = 0  # another has other pictures and sizes

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)


@cache
def _tile(folder: Path, number: int) -> Image.Image:
    return cut(folder, random.Random(number), _PHOTO)


def _mosaic(folder: Path, rng: random.Random, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size)
    numbers = iter(rng.sample(range(_TILES), _TILES))
    for top in range(0, size[1], _PHOTO[1]):
        for left in range(0, size[0], _PHOTO[0]):
            image.paste(_tile(folder, next(numbers)), (left, top))
    return image


def _tail(kinds: list[Options], folder: Path, seed: int) -> bytes:
    """The files take turns through the `kinds`, which have no bearing on their sizes."""
    rng = random.Random(seed)
    longer = min(max(round(rng.lognormvariate(math.log(600), 0.7)), 64), 5000)
    shorter = round(longer * rng.uniform(0.55, 1))
    size = (shorter, longer) if rng.random() < 1 / 3 else (longer, shorter)
    return saved(_mosaic(folder, rng, size), **kinds[seed % len(kinds)])


def _like_imagenet(folder: Path, seed: int) -> bytes:
    """Three quarters have full chroma, as ImageNet's files do. Every fourth is progressive."""
    rng = random.Random(seed)
    image = cut(folder, rng, workloads.imagenet_size(rng))
    subsampling = "4:4:4" if rng.random() < 0.75 else "4:2:0"
    return saved(image, quality=96, subsampling=subsampling, progressive=seed % 4 == 3)


def _photograph(options: Options, folder: Path, seed: int) -> bytes:
    return saved(cut(folder, random.Random(seed), _PHOTO), **options)


def _large(size: tuple[int, int], options: Options, folder: Path, seed: int) -> bytes:
    return saved(_mosaic(folder, random.Random(seed), size), **options)


def _screenshot(size: tuple[int, int], folder: Path, seed: int) -> bytes:
    return saved(screenshots.drawn(folder, random.Random(seed), size), "PNG")


# Each workload's number of files, and what makes one of a folder and a seed.
_WORKLOADS: dict[str, tuple[int, Callable[[Path, int], bytes]]] = {
    "tail": (1024, partial(_tail, _INTERLEAVED)),
    "tail, baseline": (1024, partial(_tail, [_BASELINE])),
    "photographs, 25% progressive": (1024, _like_imagenet),
    "AVIF": (256, partial(_photograph, {"format": "AVIF", "max_threads": 1})),
    "TIFF (LZW)": (256, partial(_photograph, {"format": "TIFF", "compression": "tiff_lzw"})),
    "GIF": (256, partial(_photograph, {"format": "GIF"})),
    "lossy WebP": (256, partial(_photograph, _WEBP)),
    "1920x1080 PNG": (3, partial(_large, _FHD, _PNG)),
    "4032x3024 PNG": (3, partial(_large, _12MP, _PNG)),
    "1920x1080 screenshot": (3, partial(_screenshot, _FHD)),
    "4032x3024 screenshot": (3, partial(_screenshot, _12MP)),
    "1920x1080 progressive JPEG": (3, partial(_large, _FHD, _PROGRESSIVE)),
}


def _fingerprint(setup: Setup, name: str) -> str:
    """Return a digest of all that the files follow from."""
    digest = hashlib.sha256(repr((name, setup.scale, setup.edition, PIL.__version__)).encode())
    code = [Path(__file__), Path(screenshots.__file__), Path(workloads.__file__)]
    for path in (*code, *workloads.photo_paths(setup.folder)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


@cache
def build(setup: Setup, name: str) -> list[bytes]:
    kept = _KEPT / f"{_fingerprint(setup, name)}.pickle"
    if kept.exists():
        return pickle.loads(kept.read_bytes())
    count, make = _WORKLOADS[name]
    first = 100_000 * setup.edition
    seeds = range(first, first + setup.scaled(count))
    workloads.photos(setup.folder)  # or else each thread would load them
    with ThreadPoolExecutor(cores()) as pool:
        files = list(pool.map(partial(make, setup.folder), seeds))
    _KEPT.mkdir(parents=True, exist_ok=True)
    unfinished = kept.with_suffix(".part")
    unfinished.write_bytes(pickle.dumps(files))
    unfinished.replace(kept)
    return files
