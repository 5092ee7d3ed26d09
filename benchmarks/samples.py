"""Images of 13 bands of u16 to normalised bf16 at 224x224, beside torch and tifffile."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import vispipe
from benchmarks.measure import Row, cpu_seconds, median, require
from vispipe.base.threads import cores

_BANDS, _SIDE, _SIZE = 13, 512, 224
_MEAN = np.linspace(900, 2500, _BANDS, dtype=np.float32)
_STD = np.linspace(500, 1300, _BANDS, dtype=np.float32)
_CODINGS = {
    "Deflate, interleaved strips of one row": {"compression": "zlib", "rowsperstrip": 1},
    "Deflate, planar tiles": {"compression": "zlib", "tile": (256, 256), "planar": True},
    "LZW, interleaved tiles": {"compression": "lzw", "tile": (256, 256)},
    "Zstandard, planar tiles": {"compression": "zstd", "tile": (256, 256), "planar": True},
}
_FILES_A_TASK = 4


def samples(photos: Path) -> Iterator[Row]:
    yield from _arrays(photos, "cuda", 256)
    yield from _files(photos, "cuda", 256)


def samples_on_cpu(photos: Path) -> Iterator[Row]:
    """Each figure is in seconds of the CPU, on one thread, so that other programs barely count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield from _arrays(photos, "cpu", 8)
    yield from _files(photos, "cpu", 8)
    torch.set_num_threads(threads)


def _pipeline(device: str, match: str = "torch", layout: str = "hwc") -> vispipe.Pipeline:
    stages = [
        {"op": "resize", "size": _SIZE, "match": match},
        {"op": "normalize", "divisor": 1, "mean": _MEAN, "std": _STD},
    ]
    config = {"stages": stages, "input": {"samples": "keep", "layout": layout}}
    return vispipe.Pipeline(config, device, threads=1 if device == "cpu" else None)


def _scenes(photos: Path, count: int) -> list[np.ndarray]:
    """Return u16 [512, 512, 13] each: a photograph's colours mixed into bands, with some noise."""
    rng = np.random.default_rng(0)
    scenes = []
    for path in sorted(photos.glob("*.jpg"))[:8]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((_SIDE, _SIDE)))
        mixed = pixels @ rng.uniform(0, 8, (3, _BANDS))
        scenes.append((mixed + rng.uniform(0, 32, mixed.shape)).astype(np.uint16))
    return [scenes[number % len(scenes)] for number in range(count)]


def _by_torch(images: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Return bf16 [n, 13, 224, 224], given u16 [n, 13, height, width] with any strides."""
    resized = torch.nn.functional.interpolate(
        images.float(), _SIZE, mode="bilinear", antialias=True
    )
    return resized.sub_(mean).div_(std).bfloat16()


def _statistics(device: str) -> list[torch.Tensor]:
    return [torch.from_numpy(values).view(-1, 1, 1).to(device) for values in (_MEAN, _STD)]


def _arrays(photos: Path, device: str, count: int) -> Iterator[Row]:
    peer = partial(_by_torch, mean=_statistics(device)[0], std=_statistics(device)[1])
    sizes = np.random.default_rng(0).integers(384, _SIDE + 1, (count, 2)).tolist()
    interleaved = torch.from_numpy(np.stack(_scenes(photos, count))).to(device).permute(0, 3, 1, 2)
    for layout, stack in [("hwc", interleaved), ("chw", interleaved.contiguous())]:
        order = (0, 2, 3, 1) if layout == "hwc" else (0, 1, 2, 3)
        parts = [image[None, :, :h, :w].clone() for image, (h, w) in zip(stack, sizes, strict=True)]
        cases = {
            "one size": (stack.permute(order), "torch, batched", partial(peer, stack)),
            "sizes that differ": (
                [part.permute(order)[0] for part in parts],
                "torch, in a loop",
                lambda parts=parts: torch.cat(list(map(peer, parts))),
            ),
        }
        for match in ("torch", "pillow-13"):
            with _pipeline(device, match, layout) as pipe:
                for case, (given, name, theirs) in cases.items():
                    measure = f"{count} arrays, {layout}, {case}, {match}"
                    _check(pipe(given).torch()["pixel_values"], theirs(), measure)
                    ours = partial(pipe, given)
                    yield _row(measure, count, device, ours, name, theirs)


def _read_by_peer(paths: list[Path]) -> np.ndarray:
    """Return the bits of bf16 [n, 13, 224, 224], as a worker of a DataLoader would make them."""
    import tifffile

    images = []
    for path in paths:
        image = torch.from_numpy(tifffile.imread(path, maxworkers=1))
        planes = image if len(image) == _BANDS else image.permute(2, 0, 1)
        images.append(_by_torch(planes[None], *_statistics("cpu")))
    return torch.cat(images).view(torch.int16).numpy()


def _files(photos: Path, device: str, count: int) -> Iterator[Row]:
    import tifffile

    pool = None
    if device != "cpu":
        pool = multiprocessing.get_context("spawn").Pool(cores(), torch.set_num_threads, [1])

    def theirs(paths: list[Path]) -> torch.Tensor:
        tasks = [paths[at : at + _FILES_A_TASK] for at in range(0, len(paths), _FILES_A_TASK)]
        results = (pool.imap if pool else map)(_read_by_peer, tasks)
        return torch.cat([torch.from_numpy(x).to(device) for x in results]).view(torch.bfloat16)

    scenes = _scenes(photos, 8)
    with tempfile.TemporaryDirectory() as folder, _pipeline(device) as pipe:

        def ours(paths: list[Path]) -> torch.Tensor:
            return torch.cat([batch.torch()["pixel_values"] for batch in pipe.map(paths)])

        for coding, given in _CODINGS.items():
            options: dict[str, Any] = {"photometric": "minisblack", "predictor": True, **given}
            is_planar = options.pop("planar", False)
            options["planarconfig"] = "separate" if is_planar else "contig"
            files = [Path(folder, f"{number}.tif") for number in range(len(scenes))]
            for file, scene in zip(files, scenes, strict=True):
                tifffile.imwrite(file, scene.transpose(2, 0, 1) if is_planar else scene, **options)
            paths = [files[number % len(files)] for number in range(count)]
            measure = f"{count} TIFF files, {coding}"
            _check(ours(paths), theirs(paths), measure)
            peer = "tifffile and torch" + (f", {cores()} processes" if pool else "")
            yield _row(measure, count, device, partial(ours, paths), peer, partial(theirs, paths))
    if pool:
        pool.terminate()


def _check(ours: torch.Tensor, theirs: torch.Tensor, measure: str) -> None:
    """Pillow rounds to whole samples, and torch's GPU adds in its own order: a step of bf16."""
    require(torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=0.004), measure)


def _row(
    measure: str,
    count: int,
    device: str,
    ours: Callable[[], Any],
    peer: str,
    theirs: Callable[[], Any],
) -> Row:
    if device != "cpu":
        return Row(measure, "images/s", count / median(ours), peer, count / median(theirs))
    pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(5)]
    our_time, their_time = 1e3 * np.median(pairs, axis=0) / count
    return Row(measure, "ms an image", our_time, peer, their_time)
