"""Builds the workloads from a folder of photographs, the same way each time."""

import io
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont

_TILE, _GOLDEN = (360, 270), (math.sqrt(5) - 1) / 2
_PROGRESSIVE, _PNG = {"progressive": True, "quality": 90}, {"format": "PNG", "optimize": False}
_WILD = [{}] * 10 + [_PROGRESSIVE] * 3 + [_PNG] * 5 + [{"format": "WEBP", "quality": 90}] * 2


def photo_paths(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("*.jpg"))
    if not paths:
        raise SystemExit(f"{folder} holds no .jpg files")
    return paths


@cache
def photos(folder: Path) -> list[Image.Image]:
    images = [Image.open(path).convert("RGB") for path in photo_paths(folder)]
    for photo in images:
        photo.thumbnail((1280, 1280))  # so that large ones are as full of detail as small ones
    return images


def cut(folder: Path, rng: random.Random, size: tuple[int, int]) -> Image.Image:
    """Most of a photograph, at this size."""
    photo = rng.choice(photos(folder))
    scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.85, 1)
    width, height = size[0] * scale, size[1] * scale
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    return photo.resize(size, Image.Resampling.LANCZOS, (left, top, left + width, top + height))


def saved(image: Image.Image, format: str = "JPEG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def _web(folder: Path, kinds: list[dict[str, Any]], seed: int) -> bytes:
    """The files take turns through the `kinds`, each of which overrides the options of saving."""
    rng = random.Random(seed)
    area, aspect = (
        rng.uniform(0.12e6, 0.36e6),
        rng.choice([1, 4 / 3, 4 / 3, 3 / 2, 3 / 2, 3 / 4, 2 / 3]),
    )
    image = cut(folder, rng, (round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))))
    options = {"quality": rng.randint(94, 99), "subsampling": "4:2:0" if seed % 2 else "4:4:4"}
    return saved(image, **options | {"optimize": True} | kinds[seed // 2 % len(kinds)])


def _screen(folder: Path, seed: int) -> bytes:
    """Flat panels that are full of text, and a photograph."""
    rng, image = random.Random(seed), Image.new("RGB", (1920, 1080), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    edges = [0, *sorted(rng.sample(range(200, 1800, 100), 3)), 1920]
    for left, right in itertools.pairwise(edges):
        draw.rectangle((left, 0, right, 1080), tuple(rng.randint(200, 255) for _ in range(3)))
        for top in rng.sample(range(10, 1060, 22), 36):
            text = "".join(rng.choices("etaoinshrdlucmfwyp    ", k=(right - left) // 9))
            draw.text((left + 10, top), text, (30, 30, 40), font)
    image.paste(cut(folder, rng, (640, 480)), (rng.randrange(1280), rng.randrange(600)))
    return saved(image, "PNG")


def imagenet_size(rng: random.Random) -> tuple[int, int]:
    short = rng.choice([333, 375, 375, rng.randint(300, 500)])
    return rng.choice([(500, short), (500, short), (short, 500)])


def _small(folder: Path, seed: int) -> bytes:
    rng = random.Random(seed)
    return saved(cut(folder, rng, imagenet_size(rng)), quality=95)


def _mosaic(folder: Path, size: tuple[int, int], seed: int, turn: int = 1) -> bytes:
    rng, image = random.Random(seed), Image.new("RGB", size)
    for top in range(-rng.randrange(_TILE[1]), size[1], _TILE[1]):
        for left in range(-rng.randrange(_TILE[0]), size[0], _TILE[0]):
            image.paste(_tile(folder, rng.randrange(200)), (left, top))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    return saved(image, quality=90, subsampling="4:2:0", exif=exif if turn > 1 else b"")


def _about(folder: Path, size: tuple[int, int], seed: int, turn: int = 1) -> bytes:
    """A mosaic with the area of this size, whose sides differ from it by up to a tenth."""
    stretch = 1.1 ** (seed * _GOLDEN % 1 * 2 - 1)  # no two seeds come close
    return _mosaic(folder, (round(size[0] * stretch), round(size[1] / stretch)), seed, turn)


@cache
def _tile(folder: Path, seed: int) -> Image.Image:
    return cut(folder, random.Random(seed), _TILE)


@cache
def build(folder: Path, name: str, edition: int = 0) -> list[bytes]:
    """Another `edition` has other pictures and sizes and, for web, other Huffman tables."""
    count, make = {
        "wild": (256, partial(_web, folder, [_WILD[7 * n % 20] for n in range(20)])),
        "web": (256, partial(_web, folder, [{}])),
        "web, 25% progressive": (256, partial(_web, folder, [{}, {}, {}, {"progressive": True}])),
        "progressive": (256, partial(_web, folder, [_PROGRESSIVE])),
        "png": (256, partial(_web, folder, [_PNG])),
        "screens": (32, partial(_screen, folder)),
        "500 pixels a side": (256, partial(_small, folder)),
        "fhd": (64, partial(_about, folder, (1920, 1080))),
        "1920x1080": (64, partial(_mosaic, folder, (1920, 1080))),
        "12mp": (32, partial(_about, folder, (4032, 3024))),
        "12mp, turned": (32, partial(_about, folder, (4032, 3024), turn=6)),
    }[name]
    photos(folder)  # or else each thread would load them
    with ThreadPoolExecutor() as pool:
        return list(pool.map(make, range(1000 * edition, 1000 * edition + count)))
