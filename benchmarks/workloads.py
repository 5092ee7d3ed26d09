"""Builds the JPEG workloads from a folder of photographs, the same way each time."""

import io
import math
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

_TILE = (360, 270)


@cache
def _photos(folder: Path) -> list[Image.Image]:
    photos = [Image.open(path).convert("RGB") for path in sorted(folder.glob("*.jpg"))]
    for photo in photos:
        photo.thumbnail((1280, 1280))  # so that large ones are as full of detail as small ones
    return photos


def _cut(folder: Path, rng: random.Random, size: tuple[int, int]) -> Image.Image:
    """Most of a photograph, at this size."""
    photo = rng.choice(_photos(folder))
    scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.85, 1)
    width, height = size[0] * scale, size[1] * scale
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    return photo.resize(size, Image.Resampling.LANCZOS, (left, top, left + width, top + height))


def _jpeg(image: Image.Image, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def _web(folder: Path, progressive_share: float, seed: int) -> bytes:
    rng = random.Random(seed)
    area, aspect = (
        rng.uniform(0.12e6, 0.36e6),
        rng.choice([1, 4 / 3, 4 / 3, 3 / 2, 3 / 2, 3 / 4, 2 / 3]),
    )
    image = _cut(folder, rng, (round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))))
    return _jpeg(
        image,
        quality=rng.randint(94, 99),
        subsampling="4:2:0" if seed % 2 else "4:4:4",
        optimize=True,
        progressive=seed % 5 < 5 * progressive_share,
    )


def _small(folder: Path, seed: int) -> bytes:
    rng = random.Random(seed)
    short = rng.choice([333, 375, 375, rng.randint(300, 500)])
    return _jpeg(
        _cut(folder, rng, rng.choice([(500, short), (500, short), (short, 500)])), quality=95
    )


def _mosaic(folder: Path, size: tuple[int, int], seed: int, turn: int = 1) -> bytes:
    rng, image = random.Random(seed), Image.new("RGB", size)
    for top in range(-rng.randrange(_TILE[1]), size[1], _TILE[1]):
        for left in range(-rng.randrange(_TILE[0]), size[0], _TILE[0]):
            image.paste(_tile(folder, rng.randrange(200)), (left, top))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    return _jpeg(image, quality=90, subsampling="4:2:0", exif=exif if turn > 1 else b"")


@cache
def _tile(folder: Path, seed: int) -> Image.Image:
    return _cut(folder, random.Random(seed), _TILE)


@cache
def build(folder: Path, name: str, edition: int = 0) -> list[bytes]:
    """Another `edition` has other pictures and, for web, other sizes and Huffman tables."""
    count, make = {
        "web": (256, partial(_web, folder, 0)),
        "web, 20% progressive": (256, partial(_web, folder, 0.2)),
        "500 pixels a side": (256, partial(_small, folder)),
        "fhd": (64, partial(_mosaic, folder, (1920, 1080))),
        "12mp": (32, partial(_mosaic, folder, (4032, 3024))),
        "12mp, turned": (32, partial(_mosaic, folder, (4032, 3024), turn=6)),
    }[name]
    if not _photos(folder):
        raise SystemExit(f"{folder} holds no .jpg files")
    with ThreadPoolExecutor() as pool:
        return list(pool.map(make, range(1000 * edition, 1000 * edition + count)))
